"""What a client is told: the rate-limit headers, and the refusal."""

from __future__ import annotations

import functools
import json
import math
import re
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias, get_args
from urllib.parse import quote as escape

from .._core.algorithms import BUCKET
from .._core.decision import Decision, parts, results_of, x_ratelimit_adder
from .._core.errors import RateLimited
from .._core.limits import Limit
from .._core.numbers import NEVER, SECOND, quote
from .._limiter.admission import Charge
from .._shedding.shedder import OVERLOADED

Style: TypeAlias = Literal["x-ratelimit", "x-ratelimit-epoch", "draft-11", "draft-12", "none"]
Headers: TypeAlias = list[tuple[bytes, bytes]]

IETF_STYLES = ("draft-11", "draft-12")

_PROBLEMS = "https://iana.org/assignments/http-problem-types#"


class Refusal(NamedTuple):
    status: int
    headers: Headers
    body: bytes
    decision: Decision
    is_custom: bool = False  # The `refusal` option made it, so no handler of the application's should.

    def bodiless_headers(self) -> dict[str, str]:
        """Those that still hold when the application makes a body of its own."""
        return {name: value for name, value in as_text(self.headers) if not name.startswith("content-")}

    @property
    def wait(self) -> int | None:
        """In seconds, as `Retry-After` says."""
        return retry_seconds(self.decision)


class RequestRefused(RateLimited):
    """What `enforce` raises. A subclass is also the error by which its framework ends a request."""

    def __init__(self, refusal: Refusal) -> None:
        RateLimited.__init__(self, refusal.decision)
        self.refusal = refusal


class Raised(NamedTuple):
    """In the headers, it stands for the charge behind a handler's `RateLimited`, which has only a decision."""

    decision: Decision
    backend: None = None
    key: None = None
    next_call: None = None


def check_style(style: object) -> str:
    if style not in get_args(Style):
        raise ValueError(f"headers must be one of {', '.join(map(repr, get_args(Style)))}, not {quote(style)}")
    return str(style)


def as_text(headers: Headers) -> list[tuple[str, str]]:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]


def binding(charges: Sequence[Charge | Raised]) -> Charge | Raised:
    """The charge that was refused, or else the one with the least left."""
    return min(charges, key=lambda charge: (bool(charge.decision), charge.decision.remaining))


def limit_headers(style: str | None, charges: Sequence[Charge | Raised]) -> Headers:
    if not charges or style == "none":
        return []
    charge = charges[0] if len(charges) == 1 else binding(charges)
    if not charge.decision and is_outage(charge.decision):
        return []
    if style in IETF_STYLES:
        return _ietf_headers(style == "draft-12", charges)
    headers = x_ratelimit_adder(charge.decision)((), False)
    if style == "x-ratelimit":
        return headers
    clock = charge.backend.clock if charge.backend else None
    return [_as_epoch(name, value, clock.now if clock else time.time()) for name, value in headers]


def _as_epoch(name: bytes, value: bytes, now: float) -> tuple[bytes, bytes]:
    return name, b"%d" % math.ceil(now + int(value)) if name.endswith(b"reset") else value


def _ietf_headers(is_draft_12: bool, charges: Sequence[Charge | Raised]) -> Headers:
    policies: dict[str, str] = {}
    states = {}
    # Of several charges to one limiter and key, the last has the figures.
    for charge in {(charge.backend, repr(charge.key)): charge for charge in charges}.values():
        answers = parts(charge.decision)
        retry = max([result.wait for _, result in answers], default=0) or NEVER  # No window may end after Retry-After.
        next_results = results_of(charge.decision if charge.next_call is None else charge.next_call)
        for (call, result), next_result in zip(answers, next_results, strict=True):
            limit, left = call.limit, result.remaining
            name = re.sub("%..", lambda escaped: escaped[0].lower(), escape(limit.name, safe="/ "))
            while name.lower() in map(str.lower, policies):  # Readers ignore case.
                name += "+"
            policies[name] = _policy(limit)
            wait = min(result.wait or next_result.wait or result.reset, retry)
            window = f";{'w' if is_draft_12 else 't'}={-(-wait // SECOND)}" if wait < NEVER and not limit.leased else ""
            states[name] = f";a={left}{window};c={call.cost}" if is_draft_12 else f";r={left}{window}"
    fields = [(b"ratelimit-policy", policies), (b"ratelimit", states)]
    return [
        (field, ", ".join(f'"{name}"{rest}' for name, rest in items.items()).encode())
        for field, items in fields
        if items
    ]


@functools.lru_cache(1024)
def _policy(limit: Limit) -> str:
    if limit.leased:
        return f';q={limit.capacity};qu="concurrent-requests"'
    if limit.shape.kernel != BUCKET:
        return f";q={limit.capacity};w={-(-limit.period // SECOND)}"
    fill = -(-limit.capacity * limit.period // (limit.amount * SECOND)) if limit.amount else 0
    return f";q={limit.capacity}" + (f";w={fill}" if fill else "")


def is_outage(decision: Decision) -> bool:
    return any(result.is_unavailable for result in results_of(decision))


def retry_seconds(decision: Decision) -> int | None:
    """A lease mostly ends long before it is due to, so its client is asked back in a second."""
    wait = max(
        max(1, result.blocked_for) if call.limit.leased and 0 < result.wait < NEVER else result.wait
        for call, result in parts(decision)
    )
    return -(-wait // SECOND) if wait < NEVER else None


def retry_header(refusal: Decision) -> Headers:
    seconds = retry_seconds(refusal)
    return [] if seconds is None else [(b"retry-after", b"%d" % seconds)]


def refuse(decision: Decision, replacement: tuple[str, bytes | str] | None = None) -> Refusal:
    if decision is OVERLOADED and not replacement:  # An overloaded service has no time to spare for refusals.
        return Refusal(_SHED.status, [*_SHED.headers], _SHED.body, decision)
    return _refusal(decision, replacement)


def _refusal(decision: Decision, replacement: tuple[str, bytes | str] | None) -> Refusal:
    status, seconds = 503 if is_outage(decision) else 429, retry_seconds(decision)
    kind, body = replacement or ("application/problem+json", _problem(decision, status, seconds))
    body = body.encode() if isinstance(body, str) else body
    headers = [(b"content-type", kind.encode()), (b"content-length", b"%d" % len(body))]
    return Refusal(status, headers + retry_header(decision), body, decision, is_custom=bool(replacement))


def _problem(decision: Decision, status: int, seconds: int | None) -> str:
    return json.dumps(
        {
            "type": _PROBLEMS + ("quota-exceeded" if status == 429 else "temporary-reduced-capacity"),
            "title": "Too Many Requests" if status == 429 else "Service Unavailable",
            "status": status,
            "detail": "This request is over the limit, and waiting will not help."
            if seconds is None
            else f"Try again in {seconds} s.",
            "violated-policies": [call.limit.name for call, result in parts(decision) if result.wait],
        }
    )


_SHED = _refusal(OVERLOADED, None)
