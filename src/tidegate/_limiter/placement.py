"""Where a limiter counts, and on what clock: as it was told to, or in the sandbox of a test."""

import weakref
from typing import NamedTuple, Protocol

from .._core.clock import ManualClock
from .._core.errors import StoreError
from .._core.numbers import quote
from .._runtime import fork
from .._runtime.log import log
from .._stores import BaseStore, read_settings, store_for
from . import workers


class Binding(NamedTuple):
    store: BaseStore
    clock: ManualClock | None


class Placement:
    """A `store=` and a `clock=`. In a sandbox, a shared store is checked and not opened."""

    def __init__(self, source: object, clock: ManualClock | None) -> None:
        if clock is not None and not isinstance(clock, ManualClock):
            raise TypeError(f"clock must be a ManualClock or None, not {quote(clock)}")
        self.clock = clock
        self.is_unplaced = source is None and clock is None  # If so, a server's workers may come to share it.
        self.origin: workers.LimiterOrigin | None = None
        self._source = "memory://" if source is None else source
        self._store: BaseStore | None = None
        if sandbox and not isinstance(source, BaseStore):
            settings = read_settings(self._source, {})
            self.capabilities = settings.capabilities
        else:
            settings = self.store.settings  # type: ignore[assignment]
            self.capabilities = self.store.capabilities
        self._shared_as = settings if self.capabilities.shared else None

    @property
    def store(self) -> BaseStore:
        """The real one."""
        self._store = self._store or store_for(self._source)
        return self._store

    def share_among_workers(self) -> bool:
        """For one that a web adapter uses. It says whether this has just moved it."""
        if not self.is_unplaced or sandbox or (server := workers.server_process()) is None:
            return False
        if self.origin and self.origin.is_ambiguous:
            raise StoreError(
                "workers cannot tell which of the limiters that one line makes is which; "
                f"make it once, at start-up, or {workers.NAME_A_STORE}"
            )
        with _lock:
            self._store = workers.table_of(server)
            self.capabilities, self.is_unplaced = self._store.capabilities, False
            use_sandbox(None)  # So that each limiter asks for its binding again.
        return True

    def binding(self) -> Binding:
        """What is in force now."""
        if not sandbox:
            return Binding(self.store, self.clock)
        return Binding(sandbox.stand_in_for(self._shared_as or self.store), sandbox.clock or self.clock)


class Sandbox:
    """Fresh state in memory for every store. With no clock, each limiter keeps its own."""

    def __init__(self, clock: ManualClock | None) -> None:
        self.clock = clock
        self._stand_ins: dict[object, BaseStore] = {}

    def stand_in_for(self, store: object) -> BaseStore:
        with _lock:
            if store not in self._stand_ins:
                self._stand_ins[store] = store_for("memory://")
            return self._stand_ins[store]


class Bound(Protocol):
    def _unbind(self) -> None:
        """Drops what came of `Placement.binding`, so that the next use asks again."""


sandbox: Sandbox | None = None

_lock = fork.lock()
_bound: weakref.WeakSet[Bound] = weakref.WeakSet()


def follow_sandboxes(user: Bound) -> None:
    with _lock:
        _bound.add(user)


def use_sandbox(new: Sandbox | None) -> Sandbox | None:
    """It returns the one that was in use."""
    global sandbox
    with _lock:
        old, sandbox = sandbox, new
        for user in list(_bound):
            user._unbind()
    return old


def start_afresh() -> None:
    """A sandbox that nothing will end, unless it is inside another."""
    old = use_sandbox(Sandbox(sandbox.clock if sandbox else None))
    if not old:
        log().warning(
            "reset_all() has moved this process's limiters into its own memory, so it no longer shares counts or bans "
            "with any other; it is only for tests, where tidegate.testing.isolated() also puts them back"
        )
