"""Sends each visit to its node, and again only if the reply proves that the script did not run."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from ..._core.clock import monotonic
from ..._core.errors import StoreError
from ..._core.messages import Command, Result
from ..._runtime.log import WarnOnce
from ..._runtime.loops import Flow, Loop, Promise
from ..._runtime.runtime import Runtime, run_sync
from ..base import BlobChange, Busy, Capabilities, Outage, ReplyLost, Settings
from ..pool import StillConnecting
from ..shared import WARN_EVERY, SharedStore, tries
from .nodes import Cluster, MasterNode, RedisNode
from .script import AFTER_ASKING, IN_FULL, BlobCall, ScriptCall
from .settings import RedisConfig
from .shards import ONE_SLOT, Shards
from .wire import Rejected, error_for, redact

_MOST_HOPS = 5
_PAUSE_FOR_SLOT = 0.02  # Seconds.
_BLOBS_AT_ONCE = 16  # So that a large fleet's posts do not hold the server up.


def redis_settings(config: RedisConfig) -> Settings:
    mixed_keys = config.one_slot or not Shards(config).is_split
    return Settings(RedisStore, (config,), Capabilities(shared=True, mixed_keys=mixed_keys))


class RedisStore(SharedStore):
    def __init__(self, settings: RedisConfig) -> None:
        super().__init__(repr(settings), settings.timeout)
        self._settings = settings
        self._shards = Shards(settings)
        kind = MasterNode if settings.mode == "sentinel" else RedisNode
        # The node to go to when nothing better is known.
        self._entry = kind(settings, self._shards, self._health, settings.seeds or [settings.server])
        self._cluster = Cluster(settings, self._entry) if settings.mode == "cluster" else None
        self._has_answered = False
        self._warn_of_move = WarnOnce(WARN_EVERY)

    def close(self) -> None:
        for node in (self._entry, *(list(self._cluster.nodes.values()) if self._cluster else ())):
            node.close()

    def execute(self, runtime: Runtime, command: Command) -> Flow[Sequence[Result]]:
        if sys.platform == "win32":  # Its default loop cannot watch a socket.
            return super().execute(runtime, command)
        return self._send(runtime.loop(), command)

    def _attempt(self, command: Command) -> Sequence[Result]:
        return run_sync(self._send(None, command))

    def probe(self, command: Command) -> None:
        if self._cluster:
            self._cluster.refresh_anyhow()
        with suppress(SlotMoving):
            run_sync(self._send(None, command, probing=True))

    def read_blobs(self, names: Sequence[str]) -> list[bytes | None]:
        found: list[bytes | None] = []
        while len(found) < len(names):
            at_once = _BLOBS_AT_ONCE if self._shards.heeds_tags else 1
            _, *values = self._ask(BlobCall(self._settings, names[len(found) : len(found) + at_once]))
            found += values
        return found

    def update_blob(self, name: str, change: BlobChange, durable: bool = False) -> None:
        for _ in tries(self.timeout, at_once=8):  # A lost try means that its rival has finished.
            try:
                now, data = self._ask(BlobCall(self._settings, [name]))
            except ReplyLost as lost:  # Nothing was written.
                raise Outage(*lost.args) from None
            blob = change(data, now)
            if not blob or self._ask(BlobCall.to_swap(self._settings, name, data, blob)) == [True]:
                return
        raise Outage(f"other writers to {self.label} left no turn within {self.timeout:g} s")

    def _ask(self, request: BlobCall) -> list[Any]:
        node = self._cluster.owners[request.slot()] if self._cluster else self._entry
        retries = Retries(self._settings, self._cluster, request, None)
        with node.health.errand():
            try:
                while True:
                    generation = node.generation
                    if isinstance(reply := node.ask(request), list):
                        with suppress(Outage):  # A process works on blobs for as long as it makes calls.
                            node.look_for_losses(self.losses)
                        return reply
                    node = run_sync(retries.next_node(node, generation, reply))
            except Outage:
                if self._cluster:
                    self._cluster.refresh_anyhow()
                raise

    async def _send(self, loop: Loop | None, command: Command, probing: bool = False) -> Sequence[Result]:
        """With no loop, it blocks."""
        request, node = ScriptCall(self._settings, command), self._entry
        if self._cluster:
            self._shards.home_of(request)  # A mistake is raised even in an outage.
            node = self._cluster.owners[request.slot()]
        if node.health.problem and not probing:
            node.health.check()
            return await self._send(loop, command)  # This caller has probed it, and the slot may have a new owner.
        retries = None
        try:
            while True:
                generation = node.generation
                reply = await node.pipeline(loop).submit(request) if loop else node.ask(request)
                if results := request.read(reply):
                    self._has_answered = True
                    return results
                retries = retries or Retries(self._settings, self._cluster, request, loop)
                node = await retries.next_node(node, generation, reply)
        except Outage as outage:
            if isinstance(outage, ReplyLost) and hasattr(request, "late_reply"):
                outage.late_results = {command: request.late_results}
            self._fail(node, outage, command, probing)

    def _fail(self, node: RedisNode, outage: Outage, command: Command, probing: bool) -> NoReturn:
        if isinstance(outage, SlotMoving):
            if not probing:
                self._warn_of_move("%s; such calls are left to on_error", str(outage))
            raise outage
        if isinstance(outage, Busy):
            raise node.health.note(outage, command) from None
        is_connecting = isinstance(outage, StillConnecting)
        if not self._has_answered:
            if unusable := " or ".join(self._settings.unusable()):
                outage = type(outage)(f"{outage} (tidegate cannot run the client's {unusable})")
            if isinstance(outage, Rejected) or (unusable and not is_connecting):
                raise StoreError(f"cannot use {self.label}: {outage}") from None
        if not is_connecting:  # Otherwise the probe will want that connection.
            node.retire(Outage(str(outage)))
        if probing:
            raise outage
        raise node.health.note(outage, command) from None


class SlotMoving(Outage):
    """One slot is on the move. Its node is sound."""


class _SlotMovedUnderScript(SlotMoving, ReplyLost):
    """The script had begun when it was refused a key."""


class Retries:
    """Those of one request. From the first on it goes alone, since its batch may have been refused for another."""

    def __init__(self, settings: RedisConfig, cluster: Cluster | None, request: ScriptCall, loop: Loop | None) -> None:
        self._settings = settings
        self._cluster = cluster
        self._request = request
        self._loop = loop
        self._deadline = monotonic() + settings.timeout
        self._hops = 0
        self._codes: set[str] = set()  # Of the earlier replies.

    async def next_node(self, node: RedisNode, generation: int, reply: object) -> RedisNode:
        """Where to send the request now. If nowhere, it raises."""
        code, _, detail = str(reply).partition(" ")
        cluster, request, is_repeat = self._cluster, self._request, code in self._codes
        self._codes.add(code)
        self._hops += 1
        if code in ("MOVED", "ASK") and cluster:
            host, _, port = detail.partition(" ")[2].rpartition(":")
            node = cluster.node(host, int(port), node.host)
            if code == "MOVED":
                cluster.owners[request.slot()] = node
                cluster.refresh_soon()
        elif code == "READONLY":  # After a failover, Sentinel or the name leads to the new master.
            if node.generation == generation:
                node.retire()
            if is_repeat:
                raise Outage(redact(reply, self._settings.server))
        elif code == "TRYAGAIN":  # Some of the keys have moved to the slot's next owner, or do not exist yet.
            self._hops = 0
            if is_repeat:  # Going alone may have been enough.
                await self._wait_for_slot(reply)
            node = cluster.owners[request.slot()] if cluster else node
        elif code == "CROSSSLOT" and not is_repeat:
            node.shards.is_split = True
        elif code != "NOSCRIPT":
            raise self._explain(code, detail, reply)
        if self._hops == _MOST_HOPS:
            raise SlotMoving(f"{self._settings!r} sent a request on {_MOST_HOPS} times")
        request.how = AFTER_ASKING if code == "ASK" else IN_FULL
        return node

    async def _wait_for_slot(self, reply: object) -> None:
        if monotonic() + _PAUSE_FOR_SLOT > self._deadline:
            raise SlotMoving(self._moving(reply))
        if self._loop:
            over: Promise[None] = Promise(self._loop)
            self._loop.call_later(_PAUSE_FOR_SLOT, over.resolve)
            await over
        else:
            time.sleep(_PAUSE_FOR_SLOT)

    def _moving(self, reply: object) -> str:
        return f"slot {self._request.slot()} of {self._settings!r} is migrating: {redact(reply, self._settings.server)}"

    def _explain(self, code: str, detail: str, reply: object) -> StoreError:
        label = repr(self._settings)
        if code == "FORMAT":
            version = detail.partition(" ")[0]
            return StoreError(f"a key in {label} has format version {version}, and this tidegate knows only 1")
        if code == "WRONGTYPE":
            return StoreError(f"another program uses the prefix {self._settings.prefix!r} in {label}")
        if code in ("MOVED", "ASK", "CROSSSLOT"):
            return StoreError(f"{label} is a cluster; use redis+cluster://. Also, {ONE_SLOT}")
        if "compiling" in detail:
            return StoreError(f"{label} is too old: tidegate needs Redis 7 or later, or Valkey")
        if "non local key" in detail or "rehashing of slot" in detail:
            return _SlotMovedUnderScript(self._moving(reply))
        return error_for(reply, self._settings.server)
