"""What a response says of the server's limits. Anything that makes no sense is ignored."""

import functools
import re
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from .._core.numbers import MAX_COUNT
from . import _providers as providers
from ._providers import OPENAI, Provider

RATE, OVERLOAD, FINAL = "over a limit", "the server is overloaded", "waiting will not help"  # Kinds of refusal.

_LONGEST_FIELD = 2000
_REMAINING = re.compile("(rate-?limit|^anthropic-).*remaining")
_MOST_QUOTAS = 8
_NUMBER = re.compile(r"[0-9]{1,15}(?:\.[0-9]{1,20})?")
_UNITS = {"h": 3600, "ms": 1e-3, "m": 60, "s": 1, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
_PART = re.compile(rf"({_NUMBER.pattern})({'|'.join(_UNITS)})")
_DURATION = re.compile(f"(?:{_PART.pattern})+")
_EPOCH = 10**9  # A larger number is an instant, and one a thousand times larger is in milliseconds.
_PERIODS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400}
_MEMBER = re.compile(r'("(?:[^"\\]|\\.)*"|[^;,\s"]+)((?:\s*;[^;,]*)*)')


class StatedWait(NamedTuple):
    seconds: float
    precision: float  # How far rounding may have moved it.
    is_instant: bool = False  # Whether it was given as a time on the server's clock.


class QuotaReport(NamedTuple):
    """One quota, as the server saw it when the request arrived."""

    name: str
    unit: str  # "requests", "tokens", "input_tokens", "output_tokens", or "" if the headers do not say.
    remaining: int
    limit: int | None
    reset: StatedWait | None
    refills: bool = False  # Whether it is known to refill continuously.
    rounding: int = 1  # `remaining` is a multiple of this.
    resets_for_next_call: bool = False  # With none remaining, `reset` is the wait for one call.


class Hints(NamedTuple):
    refusal: str | None
    retry_after: float | None
    reports: list[QuotaReport]
    may_resend: bool = True


NO_HINTS = Hints(None, None, [])


def plain_headers(given: Mapping[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in given.items()}


def read_hints(status: int, headers: Mapping[str, str], body: str = "", provider: Provider = OPENAI) -> Hints:
    """The headers are plain ones. `body` is that of a refusal, if it has been read."""
    reports: list[QuotaReport] = []
    if headers.get("age", "0") == "0":  # Otherwise it is from a cache.
        for each in (*_vendor_reports(headers, provider), *_ietf_reports(headers)):
            is_sound = each.limit is None or each.remaining <= each.limit > 0
            if is_sound and (each.reset or each.refills) and len(reports) < _MOST_QUOTAS:
                reports.append(each)
    if status not in (403, 429, 503, 529):
        return Hints(None, None, reports)
    retry_after, is_spent = _retry_after(headers, body), any(not each.remaining for each in reports)
    if retry_after is None and not is_spent and is_github(headers):
        retry_after = providers.GITHUB_PAUSE if status == 429 or providers.GITHUB_REFUSAL in body.lower() else None
    if status == 403 and retry_after is None and not is_spent:
        return Hints(None, None, reports)
    refusal = OVERLOAD if status > 500 or providers.OVERLOAD_ERRORS.search(body) else RATE
    refusal = FINAL if providers.FINAL_ERRORS.search(body) else refusal
    for index, each in enumerate(reports):  # A reset that repeats `Retry-After` may be the wait for one call.
        if each.reset and each.reset.seconds == retry_after and not each.refills:
            reports[index] = each._replace(resets_for_next_call=True)
    return Hints(refusal, retry_after, reports, headers.get("x-should-retry") != "false")


def is_github(headers: Mapping[str, str]) -> bool:
    return any(name in headers for name in providers.GITHUB_HEADERS)


def _server_time(headers: Mapping[str, str]) -> float:
    """`Date` has whole seconds, so our own clock is the finer one wherever the two agree."""
    now, date = time.time(), _instant(headers.get("date", ""))
    return now if date is None or 0 <= now - date < 1 else date


def _retry_after(headers: Mapping[str, str], body: str) -> float | None:
    for name in providers.PAUSE_IN_MS:
        if _NUMBER.fullmatch(text := _first(headers.get(name, ""))):
            return float(text) / 1000
    in_body = providers.PAUSE_IN_BODY.search(body)
    wait = _wait(headers.get("retry-after", ""), headers) or (in_body and _wait(in_body[1], headers))
    return wait.seconds if wait else None


def _vendor_reports(headers: Mapping[str, str], provider: Provider) -> Iterator[QuotaReport]:
    for name, limit_name, reset_name, unit, refills in _quota_headers(tuple(headers), provider):
        if (remaining := _count(headers[name])) is None:
            continue
        limit, reset = _count(headers.get(limit_name, "")), _wait(headers.get(reset_name, ""), headers)
        if not reset and (period := _PERIODS.get(name.rpartition("-")[2])):
            reset = StatedWait(period, period)
        rounding = 1000 if name.startswith("anthropic-") and unit != "requests" and remaining % 1000 == 0 else 1
        name = name[:100] + headers.get("x-ratelimit-resource", "")[:50]  # GitHub has several quotas on one host.
        yield QuotaReport(name, unit, remaining, limit, reset, refills and bool(limit), rounding)


@functools.lru_cache(64)  # A server's responses have the same names.
def _quota_headers(names: tuple[str, ...], provider: Provider) -> list[tuple[str, str, str, str, bool]]:
    """Each header for what remains, those named like it for the limit and the reset, its unit, and if it refills."""
    found = []
    for name in names:
        if _REMAINING.search(name) and not re.match(provider.ignored, name):
            limit, reset = name.replace("remaining", "limit"), name.replace("remaining", "reset-after")
            reset = reset if reset in names else name.replace("remaining", "reset")
            unit = re.findall("(?:input_|output_)?tokens|requests|$", name.replace("-", "_"))[0]
            found.append((name, limit, reset, unit, bool(re.match(provider.refilling, name))))
    return found


def _ietf_reports(headers: Mapping[str, str]) -> Iterator[QuotaReport]:
    if not (field := headers.get("ratelimit", "")[:_LONGEST_FIELD]):
        return
    policies = _members(headers.get("ratelimit-policy", "")[:_LONGEST_FIELD])
    members = {"": _parameters(field)} if "remaining=" in field else _members(field)
    for name, values in members.items():
        policy = policies.get(name, {})
        # Drafts 12, 8 to 11, and 7.
        remaining = _count(values.get("a") or values.get("r") or values.get("remaining", ""))
        reset = _wait(values.get("t") or values.get("w") or values.get("reset", ""), headers)
        if remaining is not None and policy.get("qu", "requests") == "requests":
            limit = _count(policy.get("q") or values.get("limit", ""))
            yield QuotaReport(f"ratelimit {name[:100]}", "", remaining, limit, reset, resets_for_next_call=bool(name))


def _members(field: str) -> dict[str, dict[str, str]]:
    return {name.strip('"').lower(): _parameters(rest) for name, rest in _MEMBER.findall(field)}


def _parameters(text: str) -> dict[str, str]:
    return dict(re.findall(r'\b([a-z]+)="?([^;," ]*)', text))


def _first(text: str) -> str:
    """Of a header that was sent twice, or that lists policies after its number, as Envoy's does."""
    return text.partition(",")[0].partition(";")[0].strip()


def _count(text: str) -> int | None:
    if len(text) < 13 and text.isdecimal() and text.isascii():
        return int(text)
    text = _first(text)
    return int(float(text)) if _NUMBER.fullmatch(text) and float(text) <= MAX_COUNT else None


def _wait(whole_text: str, headers: Mapping[str, str]) -> StatedWait | None:
    text = _first(whole_text)
    precision = 0.001 if "." in text or text.endswith("ms") else 1
    if _DURATION.fullmatch(text):
        return StatedWait(sum([float(number) * _UNITS[unit] for number, unit in _PART.findall(text)]), precision)
    if not _NUMBER.fullmatch(text):
        instant = _instant(text if text[:4].isdigit() else whole_text)  # An HTTP date has a comma of its own.
    elif (instant := float(text)) < _EPOCH:
        return StatedWait(instant, precision)
    elif instant >= 1000 * _EPOCH:
        instant, precision = instant / 1000, 0.001
    return None if instant is None else StatedWait(max(0, instant - _server_time(headers)), precision, True)


@functools.lru_cache(16)  # The responses of one second have the same `Date`.
def _instant(text: str) -> float | None:
    try:
        moment = datetime.fromisoformat(text) if text[:4].isdigit() else parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
