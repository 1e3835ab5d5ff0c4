"""Shows a limiter at work, and writes a made-up access log to the path given."""

import random
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tidegate import Limiter, ManualClock


def show_limiter() -> None:
    clock = ManualClock()
    limiter = Limiter("3/minute", clock=clock)
    print('Limiter("3/minute"), with alice calling every 10 seconds:')
    for _ in range(8):
        decision = limiter.hit("alice")
        verdict = (
            f"admitted, {decision.remaining} left" if decision else f"refused, retry in {decision.retry_after:g} s"
        )
        print(f"  at {clock.now:2.0f} s: {verdict}")
        clock.advance(10)


def write_log(path: Path) -> None:
    """Twenty quiet visitors, and a script that calls in bursts."""
    dice = random.Random(1)
    visits = [(dice.uniform(0, 600), f"192.0.2.{dice.randint(1, 20)}") for _ in range(400)]
    visits += [(start + dice.uniform(0, 70), "198.51.100.7") for start in (50, 290, 470) for _ in range(250)]
    with path.open("w") as log:
        for seconds, address in sorted(visits):
            moment = datetime(2026, 1, 5, 9, tzinfo=UTC) + timedelta(seconds=seconds)
            print(f'{address} - - [{moment:%d/%b/%Y:%H:%M:%S %z}] "GET / HTTP/1.1" 200 512', file=log)


if __name__ == "__main__":
    show_limiter()
    write_log(Path(sys.argv[1]))
