"""The refusal log. However many requests are refused, it writes a bounded number of lines, and counts them all.

A key's first refusal in an interval is logged at once. The rest are counted, and summed up when the interval ends.
"""

import logging
from collections import Counter
from typing import NamedTuple

from .._core.decision import parts
from .._core.numbers import SECOND
from .._http.headers import is_outage
from .._http.keys import StoredKey
from .._http.rule_set import WHOLE_POLICY
from .._limiter.admission import Charge
from .._limiter.blocks.records import BlockedKey, Record
from .._runtime import background, fork
from .values import shown_ban_key, shown_key

log = logging.getLogger("tidegate.refusals")

INTERVAL = 10  # Seconds.
_KEYS_OF_A_RULE = 10  # So that a flood under one rule leaves room for the keys of others.
_MOST_KEYS = 100
_NEW_BAN = "new_ban"
_VERBS = {
    "refused": "refused",
    "banned": "refused, for a ban,",
    "shadowed": "would have refused",
    "outage": "refused, for want of its store,",
    _NEW_BAN: "banned",
}


class _Kind(NamedTuple):
    event: str
    policy: str | None
    rule: str


class RefusalLog(fork.Forkable):
    def __init__(self) -> None:
        self._lock = fork.lock()
        self._chore = background.Chore("refusals", self.flush)
        self._start_afresh()
        fork.watch(self)

    def _start_afresh(self) -> None:
        self._repeats: dict[tuple[_Kind, StoredKey, str | None], int] = {}  # For each key and reason named.
        self._named: Counter[_Kind] = Counter()
        self._others: Counter[_Kind] = Counter()

    after_fork = _start_afresh

    def note(self, charge: Charge) -> None:
        """Of several rules that refuse a request, the one with the longest wait is named."""
        if not log.isEnabledFor(logging.INFO):
            return
        decision, terms = charge.decision, charge.terms
        event = "outage" if decision.degraded and is_outage(decision) else "refused"
        limit, reason = decision.limit, None
        if bans := [part for part in parts(decision) if part[1].reason is not None]:
            call, result = max(bans, key=lambda part: part[1].blocked_for)
            event, limit, reason = "banned", call.limit.name, result.reason
        kind = _Kind("shadowed" if terms.shadow else event, charge.backend.family.name, limit.partition("/")[0])
        if self._is_first(kind, key := charge.key[limit], reason):
            shown = shown_key(key)
            _write(kind, f"a request of {shown!r}", key=shown, count=1, reason=reason)

    def note_ban(self, policy: str, key: BlockedKey, record: Record, now: int) -> None:
        """One that has just been made."""
        kind, shown = _Kind(_NEW_BAN, policy, record.target or WHOLE_POLICY), shown_ban_key(key)
        if log.isEnabledFor(logging.INFO) and self._is_first(kind, shown, record.reason):
            seconds = round((record.until - now) / SECOND)
            _write(kind, f"{shown!r} for {seconds} s", key=shown, count=1, reason=record.reason, seconds=seconds)

    def _is_first(self, kind: _Kind, key: StoredKey, reason: str | None) -> bool:
        """Whether it gets a line of its own. Otherwise it is counted."""
        self._chore.schedule(INTERVAL)
        with self._lock:
            if (kind, key, reason) in self._repeats:
                self._repeats[kind, key, reason] += 1
                return False
            if self._named[kind] >= _KEYS_OF_A_RULE or len(self._repeats) >= _MOST_KEYS:
                self._others[kind] += 1
                return False
            self._repeats[kind, key, reason] = 0
            self._named[kind] += 1
        background.at_exit(self.flush)
        return True

    def flush(self) -> None:
        """Ends the interval."""
        with self._lock:
            repeats, others = self._repeats, self._others
            self._start_afresh()
        for (kind, key, reason), count in repeats.items():
            if count and kind.event != _NEW_BAN:
                shown = shown_key(key)
                _write(kind, f"{_more(count, 'request')} of {shown!r}", key=shown, count=count, reason=reason)
        for kind, count in others.items():
            what = _more(count, "key") if kind.event == _NEW_BAN else f"{_more(count, 'request')} of other keys"
            _write(kind, what, key=None, count=count)


def _more(count: int, thing: str) -> str:
    return f"{count} more {thing}{'s' * (count > 1)}"


def _write(kind: _Kind, what: str, reason: str | None = None, **fields: object) -> None:
    who = f"the {'shadow rule' if kind.event == 'shadowed' else 'rule'} {kind.rule!r}"
    if kind.rule == WHOLE_POLICY:
        who = "the policy"
    if reason is not None:
        fields["reason"] = reason
    because = f": {reason!r}" if reason else ""
    log.info("%s %s %s%s", who, _VERBS[kind.event], what, because, extra=kind._asdict() | fields)


REFUSALS = RefusalLog()
