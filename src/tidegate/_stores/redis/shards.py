"""Which keys may go in one run of a script.

A proxy sends a script where its first key belongs, and lets it write all its other keys there too. So a survey sends a
script by many keys, and each server tells who it is. It writes nothing.
"""

import hiredis

from ..._core.errors import StoreError
from ..base import Outage
from .script import ScriptCall, sha1
from .settings import RedisConfig
from .wire import Wire, is_temporary, query, redact

ONE_SLOT = (
    "on Redis Cluster or behind a sharding proxy, limits with different keys in one call need the store option "
    "one_slot=true"
)
_HASH_TAG = 'several limits in one call need the setting hash_tag: "{}" in it'
_SAMPLES = 16
_WHO = "return tostring(redis)"  # An address in the server's memory, which is random, and takes no rights to read.


class Shards:
    def __init__(self, settings: RedisConfig) -> None:
        self._settings = settings
        self.is_split = settings.mode == "cluster" or settings.sharded  # Whether the keys may be on several servers.
        self.heeds_tags = settings.mode != ""  # Whether those with the same text in braces are known to be on one.

    def home_of(self, request: ScriptCall) -> bytes:
        """Where the keys are split, only requests with the same home may go together."""
        if request.key_count > 1 and not self.heeds_tags:
            kind = StoreError if request.calls else Outage  # Blobs will be read one by one from now on.
            raise kind(f"{self._settings!r} is a sharding proxy, and {_HASH_TAG}")
        if request.key_count > 1 and not self._settings.one_slot and len({call.key for call in request.calls}) > 1:
            raise StoreError(ONE_SLOT)
        return request.tag if self.heeds_tags else request.keys

    def survey(self, wire: Wire, timeout: float) -> None:
        """Each new connection to a single address passes through here, since a proxy may have been set up anew."""
        prefix = self._settings.prefix
        home, *others = (sha1(b"%d" % number)[:8].decode() for number in range(_SAMPLES + 1))
        keys = [f"{prefix}:{{{home}}}:{other}:" for other in others] + [f"{prefix}:{{{other}}}:" for other in others]
        replies = query(wire, timeout, *[("EVAL", _WHO, 1, key) for key in (f"{prefix}:{{{home}}}:", *keys)])
        for reply in replies:
            if is_temporary(reply):
                raise Outage(redact(reply, wire.server))
        is_refused = isinstance(replies[0], hiredis.ReplyError)  # If that matters, the call itself will be refused too.
        is_elsewhere = [reply != replies[0] and not is_refused for reply in replies[1:]]
        self.heeds_tags = not any(is_elsewhere[:_SAMPLES])
        self.is_split |= any(is_elsewhere)
