"""The behaviour that tidegate needs of a store, as checks that its author can run against a real server."""

import asyncio
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from functools import partial

from .._core.errors import StoreError
from .._core.limits import MAX_LIMITS, Limits
from .._limiter.limiter import Limiter
from .._stores.base import Connection, Write
from .._stores.keyvalue import KeyValueStore
from .._stores.opening import open_store, read_settings

_TIMEOUT = 20  # A busy test machine is no outage.
_WORKERS = 6
_DAY = 86_400


def check(url: str, *, unreachable: str | None = None) -> None:
    """Test the store at that URL, and raise an `ExceptionGroup` with all that is wrong with it.

    `unreachable` is a URL of the same kind at which no server listens. The checks leave some keys behind, so use a
    server that is meant for tests.
    """
    settings = read_settings(url, {})
    if settings.kind is not KeyValueStore:
        raise ValueError("check takes the URL of a store that is built on tidegate.stores.Connection")
    kind, own_url, *_ = settings.arguments
    checks = [each for name, each in vars(_Checks).items() if not name.startswith("_")]
    failures = []
    for each in checks:
        try:
            each(_Checks(url, kind, own_url.in_full(), unreachable))
        except Exception as failure:
            failure.add_note(f"in the check that {each.__name__.replace('_', ' ')}")
            failures.append(failure)
    if failures:
        raise ExceptionGroup(f"{kind.__name__} failed {len(failures)} of {len(checks)} checks", failures)


class _Checks:
    """Each public method is a check. An instance uses keys that no other does."""

    def __init__(self, url: str, kind: type[Connection], connection_url: str, unreachable: str | None) -> None:
        self.url, self.unreachable, self.multi_key = url, unreachable, kind.multi_key
        self.connect = partial(kind, connection_url, _TIMEOUT)
        self.name = f"check-{os.urandom(8).hex()}"

    def _update(self, key: str, *new: tuple[bytes, float | None]) -> tuple[bytes | None, float]:
        """The value and the time that a new connection finds. It then writes the value and ttl, if given."""
        seen, key = [], self.name + key

        def change(values: Sequence[bytes | None], now: float) -> list[Write]:
            seen.append((values[0], now))
            return [Write(key, *each) for each in new]

        with closing(self.connect()) as connection:
            _expect(connection.update([key], change), True, "the result of an update with no rival")
        return seen[-1]

    def _sweep(self) -> None:
        with closing(self.connect()) as connection:
            for _ in range(1000):
                if not connection.sweep():
                    return
        raise AssertionError("sweep never returned False")

    @contextmanager
    def _limiter(self, limits: Limits) -> Iterator[Limiter]:
        """With connections of its own, as in another process."""
        with closing(open_store(self.url, timeout=_TIMEOUT)) as store:
            yield Limiter(limits, store=store, name=self.name, on_error="raise")

    def values_come_back_as_they_were_written(self) -> None:
        _expect(self._update("")[0], None, "the value of a new key")
        for value in (bytes(range(256)), b"\x01\x00\x00", os.urandom(100_000), b"\x01 "):
            self._update("", (value, 60))
            _expect(self._update("")[0], value, "the value")

    def different_keys_never_meet(self) -> None:
        keys = ["a", "A", "a.", "a:/@%20~=!", "a_", "x" * 177 + "1", "x" * 177 + "2"]
        for key in keys:
            self._update(key, (key.encode(), 60))
        for key in keys:
            _expect(self._update(key)[0], key.encode(), f"the value of the key that ends in {key[-10:]!r}")

    def the_clock_gives_seconds_since_the_epoch(self) -> None:
        times = [self._update("")[1] for _ in range(5)]
        if abs(times[0] - time.time()) > _DAY:
            raise AssertionError(f"now is {times[0]}, and this machine's time is {time.time()}")
        if all(now % 1 == 0 for now in times):
            raise AssertionError("now is in whole seconds, so a limit could be passed at the turn of each")

    def no_value_expires_early(self) -> None:
        ttls = [0.5, 1.9, 3600.5, 31 * _DAY, 366 * _DAY, 36_500 * _DAY, None]
        for ttl in ttls:
            self._update(str(ttl), (b"\x00", 0.1))  # The next write has to replace this ttl.
        written = {ttl: self._update(str(ttl), (b"\x01", ttl))[1] for ttl in ttls}
        for pause in (0, 0.3, 1.2, 0.7):
            time.sleep(pause)
            self._sweep()
            for ttl in ttls:
                value, now = self._update(str(ttl))
                if value is None and (ttl is None or now < written[ttl] + ttl):
                    raise AssertionError(f"a value with a ttl of {ttl} was gone after {now - written[ttl]:.1f} s")

    def no_update_is_lost(self) -> None:
        """A rival writes between an update's read and its write: first to a new key, and then to one that exists."""
        key, rivals = self.name, list[Future[None]]()

        def append(letter: bytes, meanwhile: Callable[[], None] = lambda: None) -> None:
            def change(values: Sequence[bytes | None], now: float) -> list[Write]:
                meanwhile()
                return [Write(key, (values[0] or b"") + letter, 60)]

            with closing(self.connect()) as connection:
                if not any(connection.update([key], change) for _ in range(20)):
                    raise AssertionError("update returned False 20 times, with one rival")

        def let_rival_in() -> None:
            if not rivals:
                rivals.append(threads.submit(append, b"r"))
                wait(rivals, 0.3)  # If the store locks, the rival has to wait.

        with ThreadPoolExecutor(1) as threads:
            for count in (1, 2):
                append(b"a", let_rival_in)
                rivals.pop().result()
                _expect(bytes(sorted(self._update("")[0] or b"")), b"a" * count + b"r" * count, "what both appended")

    def workers_admit_exactly_the_limit(self) -> None:
        """With several limits, each worker has them in another order, and a refusal must charge none."""
        limits = {"a": "1000/hour", "b": "100/hour", "c": "1000/hour"} if self.multi_key else {"b": "100/hour"}

        async def work(number: int) -> int:
            with self._limiter(dict(random.Random(number).sample(sorted(limits.items()), len(limits)))) as limiter:
                decisions = [limiter.hit() for _ in range(15)]
                decisions += await asyncio.gather(*(limiter.hit_async() for _ in range(15)))
                return sum(map(bool, decisions))

        with ThreadPoolExecutor(_WORKERS) as threads, self._limiter(limits) as limiter:
            _expect(sum(threads.map(lambda n: asyncio.run(work(n)), range(_WORKERS))), 100, "the number admitted")
            _expect({status.used for status in limiter.peek().limits.values()}, {100}, "the usage of each limit")

    def several_values_come_in_the_order_of_their_keys(self) -> None:
        if not self.multi_key:
            return
        keys = [f"{self.name}{number}" for number in random.Random(0).sample(range(100), MAX_LIMITS)]
        seen = []

        def write_every_other(values: Sequence[bytes | None], now: float) -> list[Write]:
            seen.append(list(values))
            return [Write(key, key.encode(), 60) for key in keys[::2]]

        with closing(self.connect()) as connection:
            for _ in range(2):
                _expect(connection.update(keys, write_every_other), True, "the result of an update with no rival")
        _expect(seen[-1], [key.encode() if key in keys[::2] else None for key in keys], "the values")

    def a_server_that_is_down_is_an_outage(self) -> None:
        if self.unreachable is None:
            return
        with closing(open_store(self.unreachable, timeout=2)) as store:
            try:
                decision = Limiter("1/s", store=store, name=self.name).hit()
            except Exception as error:
                kind = "a StoreError" if isinstance(error, StoreError) else type(error).__name__
                raise AssertionError(f"it should raise Outage or an OSError, and raises {kind}") from error
            _expect(decision.degraded, True, "the decision's `degraded`")


def _expect(found: object, expected: object, what: str) -> None:
    if found != expected:
        raise AssertionError(f"{what} should be {expected!r:.200}, and is {found!r:.200}")
