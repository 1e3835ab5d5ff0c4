"""The times in logs, as microseconds since the epoch."""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from .._numbers import LAST_INSTANT

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_NUMBER = re.compile(r"\d{1,19}(\.\d*)?", re.ASCII)


def parse_time(text: str) -> int:
    """Reads ISO 8601 (UTC if it has no zone), an access log's time, or epoch seconds. Raises ValueError."""
    if _NUMBER.fullmatch(text):
        instant = int(Decimal(text).scaleb(6))
    else:
        moment = datetime.strptime(text, "%d/%b/%Y:%H:%M:%S %z") if "/" in text else datetime.fromisoformat(text)
        instant = (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // _MICROSECOND
    if not 0 <= instant <= LAST_INSTANT:
        raise ValueError("it is not between 1970 and 2150")
    return instant
