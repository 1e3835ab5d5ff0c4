"""Runs each store under changing keys, killed workers and a restarted Redis. `scripts/soak` starts it. Linux only.

It fails if memory grows, or if any key passes its limit in decisions that are not `degraded`.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import random
import re
import struct
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import servers

from tidegate import Limiter, TokenBucket, remove_store

COUNT, PERIOD = 20, 1
WORKERS = 3
STORES = ("memory", "shm", "sqlite", "redis")
ADMISSION = struct.Struct("<qdd?")  # Key; the time before and after the call; degraded.
SLACK = 1e6  # Bytes of growth that are put down to chance, beside a tenth of the size.


def work(urls, folder):
    """Each call charges a busy key, which changes every few seconds, and a key that is never seen again."""
    logging.disable()
    limits = {"busy": f"{COUNT}/{PERIOD}s", "once": TokenBucket("1/s")}
    limiters = {name: Limiter(limits, store=url, name="soak") for name, url in urls.items()}
    for number in itertools.count():
        for name, limiter in limiters.items():
            before = time.monotonic()
            key = int(before / 3) * 10 + random.randrange(3)
            limiter.hit({"busy": None, "once": (os.getpid(), -number)})
            if decision := limiter.hit({"busy": key, "once": (os.getpid(), number + 1)}):
                own = key * 2**22 + os.getpid() * (name == "memory")  # In memory, each process has its own limit.
                with open(folder / name, "ab", buffering=0) as log:
                    log.write(ADMISSION.pack(own, before, time.monotonic(), decision.degraded))
        time.sleep(0.001)


def most_in_a_period(admissions):
    """Among the calls of one key that surely all fell within a period."""
    by_key = defaultdict(list)
    for key, before, after, degraded in admissions:
        if not degraded:
            by_key[key].append((before, after))
    return max(
        sum(start <= before and after < start + PERIOD for before, after in calls)
        for calls in by_key.values()
        for start, _ in calls
    )


def sizes(worker, folder, redis):
    return {
        "a worker": int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{worker.pid}/status").read_text())[1]) * 1024,
        "SQLite": (folder / "limits.db").stat().st_size,
        "Redis": int(re.search(rb"used_memory:(\d+)", redis("INFO", "memory"))[1]),
    }


def torment(seconds, urls, folder, redis):
    """The sizes, read five times a second. The first worker is spared, so that its memory can be watched."""

    def start():
        worker = multiprocessing.get_context("fork").Process(target=work, args=(urls, folder), daemon=True)
        worker.start()
        return worker

    def kill(worker):
        assert worker.is_alive(), "a worker failed"
        worker.kill()
        worker.join()

    workers, readings = [start() for _ in range(WORKERS)], []
    for step in range(1, seconds * 5 + 1):
        time.sleep(0.2)
        kill(workers.pop(random.randrange(1, WORKERS)))
        workers.append(start())
        if step % 25 == 0:
            redis.stop()
            time.sleep(0.3)
            redis.start()
        readings.append(sizes(workers[0], folder, redis))
    for worker in workers:
        kill(worker)
    return readings


def main(seconds):
    shm = f"shm://soak-{os.getpid()}?size=8MB"
    with tempfile.TemporaryDirectory() as name, servers.Redis("appendonly yes", "appendfsync no") as redis:
        folder = Path(name)
        urls = dict(zip(STORES, ["memory://", shm, f"sqlite:///{folder}/limits.db", redis.url], strict=True))
        try:
            readings = torment(seconds, urls, folder, redis)
        finally:
            remove_store(shm)
        logs = {store: list(ADMISSION.iter_unpack((folder / store).read_bytes())) for store in STORES}

    print(f"{len(readings)} workers killed, and Redis restarted {len(readings) // 25} times")
    sound = True
    for store, admissions in logs.items():
        most, degraded = most_in_a_period(admissions), sum(each[3] for each in admissions)
        print(f"{store}: {len(admissions):,} admitted, {degraded:,} degraded; at most {most} of {COUNT} in a period")
        sound &= most == COUNT and (degraded > 0 or store != "redis")
    third = len(readings) // 3
    for what in readings[0]:
        middle, last = (max(each[what] for each in part) for part in (readings[third:-third], readings[-third:]))
        print(f"{what}: at most {middle / 1e6:.1f} MB in the middle third, and {last / 1e6:.1f} MB in the last")
        sound &= last <= 1.1 * middle + SLACK
    return not sound


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=int, nargs="?", default=60, help="from 15 to 3600")
    if not 15 <= (seconds := parser.parse_args().seconds) <= 3600:
        parser.error("the seconds must be from 15 to 3600")
    sys.exit(main(seconds))
