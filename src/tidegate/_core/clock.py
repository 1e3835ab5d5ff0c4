"""The clocks that limits are kept by. Instants are microseconds since the epoch."""

import os
import time
from datetime import UTC, datetime
from functools import partial

from .numbers import LAST_INSTANT, SECOND, Duration, duration, microseconds, quote

# freezegun replaces these functions in every module that it finds them in, and cannot in the C core. In a partial it
# does not find them, so that every store keeps the same time.
monotonic_ns, _time_ns = partial(time.monotonic_ns), partial(time.time_ns)
monotonic = partial(time.monotonic)  # In seconds, for deadlines.

ANCHOR = _time_ns() - monotonic_ns()  # From the monotonic clock to the epoch.


def steady_now() -> int:
    """On a clock that never steps, and that is this process's own."""
    return (monotonic_ns() + ANCHOR) // 1000


def wall_now() -> int:
    return _time_ns() // 1000


class Clock:
    """What the rest of tidegate uses of a manual clock. Where one is optional, None stands for the real time."""

    micros: int

    def __init__(self) -> None:
        # A store reclaims a key only by the clock that wrote it. The real clock is number 0.
        self.number = int.from_bytes(os.urandom(4)) or 1
        self.alarms: list[int] = []  # The instants that tasks are sleeping until, in order.

    def move_to(self, instant: int) -> None:
        if not 0 <= instant <= LAST_INSTANT:
            raise ValueError(
                f"the time must be from 0 to {LAST_INSTANT // SECOND:,} seconds (1970 to 2150), "
                f"not {quote(instant // SECOND)}"
            )
        self.micros = instant


def now_on(clock: Clock | None) -> int:
    return clock.micros if clock else steady_now()


class ManualClock(Clock):
    """A clock that moves only when told to, for tests and replays. It reads seconds since the epoch."""

    def __init__(self, start: float | datetime = 0.0) -> None:
        super().__init__()
        self.set(start)

    @property
    def now(self) -> float:
        return self.micros / SECOND

    def set(self, seconds: float | datetime) -> None:
        """Jump forwards or back, to seconds since the epoch or to an aware datetime."""
        if not isinstance(seconds, datetime):
            self.move_to(microseconds(seconds, "the time"))
        elif seconds.utcoffset() is None:
            raise ValueError(f"the time {seconds} has no time zone; give it one, as with .replace(tzinfo=datetime.UTC)")
        else:
            self.move_to(microseconds(seconds - datetime(1970, 1, 1, tzinfo=UTC), "the time"))

    def advance(self, seconds: Duration) -> None:
        """Move forwards by that much."""
        self.move_to(self.micros + duration(seconds, "the step"))

    def __repr__(self) -> str:
        return f"ManualClock({self.now})"
