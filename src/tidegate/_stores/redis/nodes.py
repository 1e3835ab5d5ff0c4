"""The places that requests go to: a server, a proxy's shards, the master that Sentinel names, and a Cluster's nodes."""

from __future__ import annotations

import math
import re
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import hiredis

from ..._core.clock import monotonic
from ..._core.errors import StoreError
from ..._runtime.background import Chore, weakly
from ..._runtime.log import WarnOnce, log
from ..._runtime.loops import Loop
from ..base import Outage, ReplyLost
from ..pool import Pool
from ..shared import WARN_EVERY, Health
from .pipeline import Pipeline
from .script import SLOTS, BlobCall, ScriptCall, pack_requests
from .settings import Address, Endpoint, RedisConfig
from .shards import Shards
from .wire import Rejected, Wire, connect, error_for, first_of, is_temporary, query

_ASK_EVERY, _LOOK_EVERY = 0.25, 5.0  # Seconds between questions to a sentinel, and between looks for losses.
_LOGIN = ("username", "password")
_LOSSES = {
    "eviction": "%s is evicting keys, and each of tidegate's gets a fresh allowance; give it memory, or use noeviction",
    "restart": "%s has restarted empty, so every key has a fresh allowance; turn its persistence on to keep usage",
}


class RedisNode(Pool[Wire]):
    """The connections to the first of `servers` that answers. A thread takes one for each call."""

    def __init__(self, settings: RedisConfig, shards: Shards, health: Health, servers: list[Endpoint]) -> None:
        super().__init__(settings.timeout)
        self.health = health
        self.shards = shards
        self.host = servers[0].address[0]
        self._settings = settings
        self._servers = list(servers)
        self._pipelines: dict[Loop, Pipeline] = {}
        self._info: dict[bytes, bytes] = {}  # The last reply to INFO.
        self._info_at = self._next_look = 0.0
        self._warn_of_loss = {cause: WarnOnce(WARN_EVERY) for cause in _LOSSES}

    def after_fork(self) -> None:
        super().after_fork()
        self._pipelines = {}

    def retire(self, failure: Outage | None = None) -> None:
        self._pipelines = {}
        super().retire(failure)

    def close(self) -> None:
        self.retire()

    def ask(self, request: ScriptCall) -> Any:
        wire = self.take_idle() or self.take()
        if self.shards.is_split:
            try:
                self.shards.home_of(request)
            except StoreError:
                self.give_back(wire)
                raise
        try:
            reply = wire.ask(pack_requests([request]), self.timeout)[0]
        except ReplyLost:
            self.discard(wire)
            request.late_reply = partial(wire.late_reply, 0)
            raise
        self.give_back(wire)
        return reply

    def pipeline(self, loop: Loop) -> Pipeline:
        if not (pipeline := (pipelines := self._pipelines).get(loop)):
            for other in list(pipelines):
                if other.is_closed():
                    pipelines.pop(other, None)
            pipeline = pipelines[loop] = Pipeline(self, self.shards, loop, on_end=pipelines.pop)
        return pipeline

    def look_for_losses(self, counts: Counter[str]) -> None:
        """Now and then, it compares the server's INFO with the last, to see whether it has lost usage, and why."""
        if (now := monotonic()) < self._next_look:
            return
        self._next_look = now + _LOOK_EVERY
        reply = self.ask(BlobCall.for_info(self._settings))
        if not isinstance(reply, bytes):
            if not is_temporary(reply):
                self._next_look = math.inf  # Each refusal would go into the server's ACL log.
            return
        new = dict(re.findall(rb"(\w+):(\w+)", reply))
        if cause := _cause_of_loss(self._info or new, new, monotonic() - self._info_at):
            counts[cause] += 1
            self._warn_of_loss[cause](_LOSSES[cause], self.health.label)
        self._info, self._info_at = new, now

    def _connect(self) -> Wire:
        return first_of(self._servers, self.timeout, self._connect_to)

    def _connect_to(self, server: Endpoint, timeout: float) -> Wire:
        """It waits for a reply, since a frozen server still accepts connections, and would run a charge on waking.

        Each step may take the timeout, and goes on when its caller has stopped waiting.
        """
        wire = connect(server, timeout)
        if self._settings.mode:
            query(wire, timeout, ("GET", f"{self._settings.prefix}:"))
        else:
            self.shards.survey(wire, timeout)
        return wire


def _cause_of_loss(old: dict[bytes, bytes], new: dict[bytes, bytes], seconds_between: float) -> str | None:
    if new.get(b"run_id") == old.get(b"run_id"):
        return "eviction" if int(new.get(b"evicted_keys", 0)) > int(old.get(b"evicted_keys", 0)) else None
    is_young = int(new.get(b"uptime_in_seconds", 0)) <= seconds_between + 1  # Otherwise it is a failover.
    return "restart" if is_young and new.get(b"rdb_last_load_keys_loaded") == new.get(b"aof_enabled") == b"0" else None


class MasterNode(RedisNode):
    """After a planned failover the old master takes writes for seconds, so a thread keeps asking a sentinel.

    Its `servers` are the sentinels.
    """

    def __init__(self, settings: RedisConfig, shards: Shards, health: Health, servers: list[Endpoint]) -> None:
        self._address: Address | None = None
        self._watcher = Chore("sentinel", weakly(self._follow))
        self._forget_sentinel()
        super().__init__(settings, shards, health, servers)

    def _forget_sentinel(self) -> None:
        self._asking = threading.RLock()  # With no threads, a move is followed by a connection within the asking.
        self._sentinel: Wire | None = None
        self._is_followed = False

    def after_fork(self) -> None:
        self._forget_sentinel()
        super().after_fork()

    def close(self) -> None:
        self._is_followed, self._sentinel = False, None
        super().close()

    def _connect(self) -> Wire:
        with self._asking:
            address, self._is_followed = self._find_master(), True
        self._watcher.schedule(_ASK_EVERY)
        return self._connect_to(self._settings.server.at(address), self.longest_wait)

    def _follow(self) -> float | None:
        with self._asking, suppress(Outage):  # With no sentinel to ask, the master is as good as it was.
            if self._is_followed:
                self._find_master()
        return _ASK_EVERY if self._is_followed else None

    def _find_master(self) -> Address:
        address = None
        if wire := self._sentinel:
            self._sentinel = None
            with suppress(Outage):
                address = self._ask(wire, self._settings.timeout)
        address = address or first_of(self._servers, self.timeout, self._connect_and_ask)
        before, self._address = self._address, address
        if before and before != address:
            self.retire()
            at = self._settings.server.at
            log().warning("the master of %s has moved from %r to %r", self.health.label, at(before), at(address))
        return address

    def _connect_and_ask(self, sentinel: Endpoint, timeout: float) -> Address:
        try:
            return self._ask(connect(sentinel, timeout), timeout)
        except Rejected as refusal:
            if not (self._settings.shares_login and str(refusal).startswith(("NOAUTH", "NOPERM"))):
                raise
        login = {name: self._settings.server.arguments.get(name) for name in _LOGIN}
        return self._ask(connect(replace(sentinel, arguments=sentinel.arguments | login), timeout), timeout)

    def _ask(self, wire: Wire, timeout: float) -> Address:
        service = self._settings.service
        reply = _answer_to(wire, timeout, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)
        if not reply:
            raise Rejected(f"the sentinel knows no service {service!r}")
        self._sentinel = wire
        return self._settings.master_host or reply[0].decode(), int(reply[1])


class Cluster:
    """The owner of each slot, as far as is known. A node that is not the owner says who is."""

    def __init__(self, settings: RedisConfig, entry: RedisNode) -> None:
        self.owners = [entry] * SLOTS
        self.nodes: dict[Address, RedisNode] = {}
        self._refresher = Chore("slots", weakly(self._refresh))
        self._settings, self._entry = settings, entry

    def node(self, host: str, port: int, told_by: str) -> RedisNode:
        """An empty host stands for that of the node that named it, which is `told_by`."""
        settings = self._settings
        address = (host if host not in ("", "?") else told_by, port)
        address = settings.remap(address) if settings.remap else address
        if address not in self.nodes:
            server = settings.server.at(address)
            health = Health(self._entry.health.store, f"the node {server!r} of {settings!r}")
            self.nodes.setdefault(address, RedisNode(settings, self._entry.shards, health, [server]))
        return self.nodes[address]

    def refresh_soon(self) -> None:
        if not self._refresher.is_running:
            self._refresher.schedule()

    def refresh_anyhow(self) -> None:
        """After a failure, since a dead node names no successor. It blocks if no thread can be had."""
        self.refresh_soon()
        self._refresher.catch_up()

    def _refresh(self) -> None:
        healthy = [self._settings.server.at(at) for at, node in list(self.nodes.items()) if not node.health.problem]
        with suppress(Outage):
            first_of([*healthy, *self._settings.seeds], self._settings.timeout, self._learn_from)

    def _learn_from(self, server: Endpoint, timeout: float) -> None:
        for first, last, (host, port, *_), *_ in _answer_to(connect(server, timeout), timeout, "CLUSTER", "SLOTS"):
            owner = self.node((host or b"").decode(), port, server.address[0])
            self.owners[first : last + 1] = [owner] * (last + 1 - first)


def _answer_to(wire: Wire, timeout: float, *command: str) -> Any:
    (reply,) = query(wire, timeout, command)
    if isinstance(reply, hiredis.ReplyError):
        raise error_for(reply, wire.server)
    return reply
