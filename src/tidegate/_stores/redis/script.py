"""Visits, and work on blobs, as calls of a Lua script."""

import functools
import hashlib
import math
import struct
from binascii import crc_hqx
from bisect import bisect_right
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any, Self

from ..._core.clock import ManualClock, wall_now
from ..._core.keys import short_bytes
from ..._core.limits import Limit
from ..._core.messages import CHANGES, HIT, Call, Command, Grant, Result
from ..._core.numbers import NEVER
from ..._runtime.loops import Promise
from ..base import Blob
from .settings import RedisConfig

SLOTS = 16384
# How a script is sent. With the last two it goes in full and alone, to a server that may not know it.
BY_DIGEST, IN_FULL, AFTER_ASKING = range(3)

_FILES = {file.name: file.read_bytes() for file in (files(__package__) / "lua").iterdir()}
_KERNELS = ("bucket", "ledger", "weighted")
# `run.lua` and `cells.lua` unpack these, and `quick.lua` does as far as the cost.
_VISIT, _SHAPE, _CALL = struct.Struct("<BBd"), struct.Struct("<B7d??"), struct.Struct("<8d")
_RESULT, _GRANT = struct.Struct("<8q"), struct.Struct("<9q")
_REAL_CLOCK = _CALENDAR = -1
# With the first, a replica or a full server refuses the script before it starts.
_WRITING, _READING = b"#!lua\n", b"#!lua flags=no-writes\n"
_BULK = b"$%d\r\n%b\r\n"  # A word of a command, with its length. `hiredis.pack_command` takes four times as long.
_BLOB_TAG = "%blob"  # No limiter's name is encoded like this.


def _bulk(word: bytes) -> bytes:
    return _BULK % (len(word), word)


@functools.cache
def _script(kernels: int, is_change: bool, is_quick: bool) -> bytes:
    """Redis runs a script from the top each time, so only the kernels whose bits are set go into it."""
    used = [name for number, name in enumerate(_KERNELS) if kernels >> number & 1]
    quick = _FILES["quick.lua"].replace(b"-- KERNELS", b"".join(_FILES[f"quick_{name}.lua"] for name in used))
    general = [_FILES[f"{name}.lua"] for name in ["cells", *used, "change" if is_change else "decide", "run"]]
    return b"".join([_WRITING, _FILES["start.lua"], quick if is_quick else b"", *general])


def sha1(data: bytes) -> bytes:
    return hashlib.sha1(data, usedforsecurity=False).hexdigest().encode()


class _Prepared:
    """What is the same in each request for a limit."""

    __slots__ = ("fixed_tag", "kernel_bit", "key_middle", "key_start", "most_quick", "shape", "unit_hit", "unit_script")

    def __init__(self, settings: RedisConfig, limit: Limit) -> None:
        shape = limit.shape._replace(slots=_CALENDAR) if limit.edges else limit.shape
        limiter_name, _, _ = limit.scope.partition(b":")
        self.kernel_bit = 1 << shape.kernel
        self.shape = _SHAPE.pack(*shape, limit.leased)
        self.key_start = settings.prefix.encode() + b":{"
        self.key_middle = b"}:" + limit.scope + b":"
        self.fixed_tag = limiter_name if settings.one_slot else None
        is_special = limit.edges or limit.leased or limit.phase or limit.from_first
        self.most_quick = 0 if is_special else limit.capacity  # The highest cost that a quick kernel takes.
        self.unit_script = _script(self.kernel_bit, False, True)
        self.unit_hit = _bulk(_VISIT.pack(HIT, 1, _REAL_CLOCK) + self.shape + _pack_call(Call(limit, "", 1)))
        limit.store_data = self


def _pack_visit(command: Command) -> tuple[bytes, bytes]:
    """The script, and its argument."""
    operation, clock = command.operation, command.clock
    packed = _VISIT.pack(operation, len(command.calls), clock.micros if clock else _REAL_CLOCK)
    kernels, is_quick = 0, operation == HIT
    for call in command.calls:
        prepared: _Prepared = call.limit.store_data
        kernels |= prepared.kernel_bit
        is_quick = is_quick and 0 < call.cost <= prepared.most_quick and call.max_delay == NEVER and not call.overdraft
        packed += prepared.shape + _pack_call(call)
        if call.limit.edges:
            packed += _nearby_edges(call.limit, clock)
    return _script(kernels, operation in CHANGES, is_quick), _bulk(packed)


def _pack_call(call: Call) -> bytes:
    receipt = call.receipt
    return _CALL.pack(
        call.cost, call.overdraft, call.max_delay, call.duration, receipt.stamp, receipt.generation, call.spare,
        call.lateness,
    )  # fmt: skip


def _nearby_edges(limit: Limit, clock: ManualClock | None) -> bytes:
    """The server picks among these by its own clock, so ours may be off by two windows."""
    first = max(0, bisect_right(limit.edges, clock.micros if clock else wall_now()) - 3)
    return struct.pack("<6d", *[*limit.edges[first : first + 6], 0, 0, 0][:6])


class ScriptCall:
    """A command, packed for one store. `keys` and `argument` are as they go on the wire."""

    __slots__ = ("argument", "calls", "how", "key_count", "keys", "late_reply", "queued_at", "reply", "script", "tag")
    late_reply: Callable[[], Any]  # Once it has been given up after it was sent. See `Wire.late_reply`.
    reply: Promise[Any]  # These two are set by a pipeline.
    queued_at: float

    def __init__(self, settings: RedisConfig, command: Command) -> None:
        self.how = BY_DIGEST
        self.calls = command.calls
        self.key_count = len(command.calls)
        self.keys = b""
        for call in command.calls:
            prepared: _Prepared = call.limit.store_data or _Prepared(settings, call.limit)
            key = short_bytes(call.key)
            # Cluster places a key by its first braces, so a user's own braces come too late to matter.
            self.tag = prepared.fixed_tag or b"%04x" % crc_hqx(key, 0)
            name = b"".join((prepared.key_start, self.tag, prepared.key_middle, key))
            self.keys += _BULK % (len(name), name)
        is_unit_hit = command.operation == HIT and call.cost == 1 and call.max_delay == NEVER and self.key_count == 1
        if is_unit_hit and prepared.most_quick and not command.clock:
            self.script, self.argument = prepared.unit_script, prepared.unit_hit
        else:
            self.script, self.argument = _pack_visit(command)

    def slot(self) -> int:
        return crc_hqx(self.tag, 0) % SLOTS

    def read(self, reply: object) -> list[Result]:
        """Empty if the reply is an error, which means that the request did not run."""
        if type(reply) is not bytes:
            return []
        if len(reply) == _RESULT.size and self.key_count == 1:
            return [Result(*_RESULT.unpack(reply))]
        if len(reply) == _RESULT.size * self.key_count:
            return [Result(*fields) for fields in _RESULT.iter_unpack(reply)]
        if len(reply) == _GRANT.size * self.key_count:
            return [Grant(Result(*fields), taken) for *fields, taken in _GRANT.iter_unpack(reply)]
        return []

    def late_results(self) -> list[Result] | None:
        reply = self.late_reply()
        return None if reply is None else self.read(reply)


class BlobCall(ScriptCall):
    """A call of `blob.lua`, which goes alone."""

    def __init__(self, settings: RedisConfig, names: Sequence[str], argument: bytes = b"") -> None:
        self.how = BY_DIGEST
        self.calls = ()
        self.keys = b"".join(_bulk(f"{settings.prefix}:{{{_BLOB_TAG}}}:{name}".encode()) for name in names)
        self.key_count = len(names)
        self.tag = _BLOB_TAG.encode()
        self.argument = _bulk(argument)
        self.script = (_WRITING if argument else _READING) + _FILES["blob.lua"]

    @classmethod
    def for_info(cls, settings: RedisConfig) -> Self:
        """As a script with a key, INFO gets through a proxy."""
        request = cls(settings, [""])
        request.script = _READING + b"return redis.call('INFO', 'server', 'persistence', 'stats')"
        request.how = IN_FULL
        return request

    @classmethod
    def to_swap(cls, settings: RedisConfig, name: str, old: bytes | None, new: Blob) -> Self:
        milliseconds = 0 if new.seconds is None else max(1, math.ceil(1000 * new.seconds))
        expected = b"" if old is None else sha1(old)
        return cls(settings, [name], struct.pack("<dB", milliseconds, len(expected)) + expected + new.data)


def pack_requests(requests: Sequence[ScriptCall]) -> bytes:
    """One call for requests that go together, so that the server sets the script up once."""
    keys, arguments, key_count = [], [], 0
    for request in requests:
        keys.append(request.keys)
        arguments.append(request.argument)
        key_count += request.key_count
    return _opening(request.script, request.how, key_count, len(requests)) + b"".join(keys + arguments)


@functools.lru_cache(512)
def _opening(script: bytes, how: int, key_count: int, argument_count: int) -> bytes:
    """A call of the script, as far as its first key."""
    words = [b"EVALSHA", sha1(script)] if how == BY_DIGEST else [b"EVAL", script]
    words.append(b"%d" % key_count)
    call = b"*%d\r\n" % (len(words) + key_count + argument_count) + b"".join(map(_bulk, words))
    return b"*1\r\n" + _bulk(b"ASKING") + call if how == AFTER_ASKING else call
