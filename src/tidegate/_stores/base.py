"""What a store is: to users, to the rest of tidegate, and to the author of one."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias, TypeVar

from .._core.clock import ManualClock
from .._core.decision import Decision
from .._core.errors import StoreError
from .._core.limits import LimitSet
from .._core.messages import Command, Result
from .._core.numbers import NEVER, SECOND
from .._runtime.runtime import Runtime

T = TypeVar("T")


class Outage(StoreError):
    """A failure that may pass, and so is left to `on_error`. Any other `StoreError` is a mistake in set-up."""


class ReplyLost(Outage):
    """The command was sent, and may have run."""

    # For a command whose receipts may yet be learned, a function that gives them, or None so far. It does not wait,
    # and it raises `Outage` once they never can be.
    late_results: Mapping[Command, Callable[[], Sequence[Result] | None]] = {}


class RolledBack(Outage):
    """The server ended a transaction because this process stalled in it. Nothing was written."""


class Busy(Outage):
    """The call queued for 2 s, or for the store's timeout if that is longer, at a store that is answering.

    It was never sent, and it does not count against the store's health.
    """


class FastPath(Protocol):
    def decide(self, operation: int, key: object, cost: object, /) -> Decision | None:
        """A HIT or PEEK that needs no waiting. With None, nothing has changed, and the call must take the full path."""


class Blocked:
    """A fast path leaves a call alone if it has one of these keys, or if the two marks differ."""

    def __init__(self, store_mark: Sequence[int] | None = None) -> None:
        self.keys: dict[Any, bytes] = {}  # Those that may be blocked.
        self.seen_mark = array("q", [0])  # The store's `change_mark`, when the keys were last up to date.
        self.store_mark = store_mark or self.seen_mark


class Capabilities(NamedTuple):
    """What a store can do. Its settings tell, so that it need not be opened to ask."""

    shared: bool = False  # Other processes see it, and so it can fail.
    prefetch: bool = True  # It takes prefetch, if it has no fast path.
    multi_key: bool = True  # One visit can decide on several cells.
    mixed_keys: bool = True  # Those cells may be of different keys.


class Blob(NamedTuple):
    data: bytes
    seconds: float | None  # How long it lasts, or None for ever.

    def expiry(self, now: int) -> int:
        return NEVER if self.seconds is None else min(now + round(self.seconds * SECOND), NEVER)


BlobChange: TypeAlias = Callable[[bytes | None, int], Blob | None]


class Occupancy(NamedTuple):
    """The shares of a table that are in use, from 0 to 1."""

    cells: float
    entries: float


class Settings(NamedTuple):
    """A store's address and options, checked. Equal settings are the same store."""

    kind: Callable[..., "BaseStore"]
    arguments: tuple[Any, ...]
    capabilities: Capabilities


class Store:
    """State that limiters can share. `open_store` makes one."""

    def __new__(cls, *_: object, **__: object) -> Self:
        if cls is Store:
            raise TypeError("a Store comes from open_store(url)")
        return super().__new__(cls)

    def close(self) -> None:
        """Close idle connections. State is kept, and the next call connects again."""


class BaseStore(Store):
    """What the rest of tidegate uses of a store."""

    capabilities = Capabilities()
    settings: Settings | None = None  # Those that it was opened with.
    timeout: float = 0  # The seconds that a visit may take.
    is_new_file = False  # Whether opening it made its file, so that no other process was using it.
    # One 64-bit number that every user of the store can read and write with no visit, if the store has such a place.
    change_mark: Any = None
    _shared_instances: dict[object, Any]
    source: object = None  # What `reopen` needs to open it in another process.
    reopen: Callable[[object], Store]

    def __new__(cls, *_: object, **__: object) -> Self:
        self = super().__new__(cls)
        self._shared_instances = {}
        return self

    async def execute(self, runtime: Runtime, command: Command) -> Sequence[Result]:
        """Carries out the command atomically, as `engine.visit` does. It runs under `Runtime.shield`."""
        raise NotImplementedError

    def fast_path(self, limits: LimitSet, clock: ManualClock | None, blocked: Blocked) -> FastPath | None:
        """None if each call takes a round trip."""
        return None

    def read_blobs(self, names: Sequence[str]) -> list[bytes | None]:
        """The data under each name, or None where it is missing or has expired. Each is whole, but may be of another
        moment than the next. It blocks, and writes nothing."""
        raise NotImplementedError

    def update_blob(self, name: str, change: BlobChange, durable: bool = False) -> None:
        """Replaces a blob atomically by `change(data, now)`, unless that is None. It blocks.

        `now` is the store's time, in microseconds. `change` may run several times, and the last counts. An `Outage`
        here does not mark the store as down, and only after a `ReplyLost` may the write have been made. A store
        that has a disk puts a `durable` write on it before it returns.
        """
        raise NotImplementedError

    def occupancy(self) -> Occupancy | None:
        """None unless it is a shared table."""
        return None

    def is_replaced(self) -> bool:
        """Whether its file has been deleted, so that its URL now leads to other state."""
        return False

    def shared_instance(self, make: Callable[[], T]) -> T:
        """An object that all limiters on this store share, such as their wait queues. `make` is called once."""
        instance: T = self._shared_instances.get(make) or self._shared_instances.setdefault(make, make())
        return instance

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reopen, (self.source,)


class Write(NamedTuple):
    """A new value for a key. Keep it for at least `ttl` seconds, or for ever if that is None."""

    key: str
    value: bytes
    ttl: float | None


class LastingWrite(Write):
    """One for a long period. It should outlast a crash, if the server is set up for that."""


class DurableWrite(Write):
    """One that a crash must not undo."""


Change: TypeAlias = Callable[[Sequence[bytes | None], float], Sequence[Write]]


class Connection(ABC):
    """One connection to a store of your own. It is used by one thread at a time, and never across a fork.

    Raise `Outage` or an `OSError` for a failure that may pass, and `StoreError` for a mistake in set-up.
    A connection that has raised is closed, and not used again.
    """

    multi_key: ClassVar[bool] = False  # Whether `update` can change several keys at once.

    @abstractmethod
    def __init__(self, url: str, timeout: float) -> None:
        """Connect. No later call should wait for the server for more than `timeout` seconds."""

    @abstractmethod
    def update(self, keys: Sequence[str], change: Change) -> bool:
        """Read the keys and the clock, call `change(values, now)`, and make the writes that it returns, atomically.

        A missing key's value is None, and `now` is seconds since the epoch. If another writer has changed one of the
        keys since they were read, write nothing and return False: `update` is then called again.
        """

    def sweep(self) -> bool:
        """Delete a small batch of expired values, if the server does not, and return whether there may be more."""
        return False

    def close(self) -> None:  # noqa: B027 (it is optional)
        """Disconnect."""

    @classmethod  # noqa: B027
    def check_url(cls, url: str) -> None:
        """Raise `ValueError` if the URL is malformed, without connecting."""
