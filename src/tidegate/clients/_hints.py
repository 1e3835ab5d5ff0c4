"""How long a response asks its client to stay away. Anything that makes no sense is ignored."""

import re
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

BUSY = (429, 503)

_LONGEST_VALUE = 2000
_NUMBER = r"\d{1,15}(?:\.\d{1,9})?"
_UNITS = {"h": 3600, "ms": 1e-3, "m": 60, "s": 1, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
_PART = rf"({_NUMBER})({'|'.join(_UNITS)})"
_EPOCH = 10**9  # A larger number is an instant, and one a thousand times larger is in milliseconds.


def wanted_pause(status: int, given: Mapping[str, str], otherwise: float = 0) -> float:
    headers = {name.lower(): value.strip() for name, value in given.items() if len(value) <= _LONGEST_VALUE}
    # An instant is measured against the server's own clock, where it tells the time.
    now = _instant(headers.get("date", "")) or time.time()
    if status in (*BUSY, 403) and (pause := _seconds(headers.get("retry-after", ""), now)) is not None:
        return pause
    if headers.get("age", "0") != "0":  # From a cache.
        return otherwise
    return max((_seconds(reset, now) or 0 for reset in _resets(headers)), default=0) or otherwise


def _resets(headers: Mapping[str, str]) -> Iterator[str]:
    """When each quota with nothing left starts again."""
    for name, value in headers.items():
        if value in ("0", "0.0") and re.search("rate-?limit.*remaining", name):
            yield headers.get(name.replace("remaining", "reset"), "")
    field = re.sub(r'"(?:[^"\\]|\\.)*"', "", headers.get("ratelimit", ""))
    for member in [field] if "remaining=" in field else field.split(","):
        values = dict(re.findall(r"\b([a-z]+)=([^;, ]*)", member))
        for left, reset in (("a", "w"), ("r", "t"), ("remaining", "reset")):  # Drafts 12, 8 to 11, and 7.
            if values.get(left) == "0":
                yield values.get(reset, "")


def _seconds(text: str, now: float) -> float | None:
    if re.fullmatch(_NUMBER, text, re.ASCII):
        number = float(text)
        return number if number < _EPOCH else max(0, (number if number < 1000 * _EPOCH else number / 1000) - now)
    if re.fullmatch(f"(?:{_PART})+", text, re.ASCII):
        return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
    instant = _instant(text)
    return None if instant is None else max(0, instant - now)


def _instant(text: str) -> float | None:
    try:
        moment = datetime.fromisoformat(text) if text[:4].isdigit() else parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
