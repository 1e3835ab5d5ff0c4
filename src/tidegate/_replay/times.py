"""The times in logs, as microseconds since the epoch. A time is read whole, or not at all."""

import functools
import re
from contextlib import suppress
from datetime import datetime, timedelta, tzinfo
from decimal import Decimal

from .._core.numbers import DAY, LAST_INSTANT, SECOND, quote
from .lines import Unreadable

_POWERS = {"s": 6, "ms": 3, "us": 0, "ns": -3}  # Of ten, from each unit to microseconds.
_EPOCHS = range(631_152_000 * SECOND, LAST_INSTANT + 1)  # From 1990. No number is among them in two units.
_EPOCH, _MICROSECOND, _MINUTE = datetime(1970, 1, 1), timedelta(microseconds=1), 60 * SECOND
_MONTH_NAMES = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_MONTHS = {name[:length]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, 9)}
# In hours. CST, IST, BST and the like stand for several zones each, so only --tz can settle them.
_ZONES = {"Z": 0, "UTC": 0, "GMT": 0, "PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "EST": -5, "EDT": -4, "WET": 0}
_ZONES |= {"WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "AEST": 10, "AEDT": 11}
_OTHER_ZONES = "(?:AC|AK|AW|NZ|SA|[A-Z])[SD]T|MSK|[CEW]AT|HKT|PKT|WIB|WITA?|MES?T"
PARTS_OF_TIME = ("tz", "zone", "timezone", "time_zone", "offset", "utc_offset", "ampm", "am_pm", "am/pm")  # Columns.
# What may be left of a time after its first word.
REST_OF_TIME = (
    r"(?: \d\d?:\d\d(?::\d\d)?(?![\d:a-f]))?(?:[.,]\d+)?(?: ?[AaPp]\.?[Mm]\b\.?)?"
    rf"(?: ?(?:{'|'.join(_ZONES)}|{_OTHER_ZONES})\b)?(?: ?[+-]\d\d:?\d\d\b|[+-]\d\d?\b)?"
)

_NUMBER = re.compile(r"(?![1-9]\d{0,2},\d{3}$)\d{1,19}(?:[.,]\d{0,30})?", re.ASCII)  # 1,500 may be thousands.
_COMPACT = re.compile(r"^(199\d|20\d\d)(0[1-9]|1[0-2])([0-2]\d|3[01])(?=(?:\d\d){0,3}(?!\d))", re.ASCII)
_AROUND_SECONDS = re.compile(r"(.*\d:\d\d:)([0-5]\d)(?:[.,](\d+))?(?![.,\d])(.*)", re.ASCII)
_YEAR_LAST = re.compile(r"^([A-Z, ]+\d\d?) (\d\d:.*) (\d{4})$")  # Mon Jan 5 09:00:00 CET 2026
_PART = r"(\d{1,4}|[A-Z]{3,9})(?:ST|ND|RD|TH)?"
_WRITTEN = re.compile(
    rf"(?:(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,? )?{_PART}[-/. ]+{_PART}[-/., ]+{_PART}"
    r"(?:(?:[T:_]|,? +(?:T|@ |AT )?)(\d(?=:)|[01]\d|2[0-3]):?([0-5]\d)(?::?([0-5]\d|60)(?:[.,](\d+))?)?(?: ?([AP])M)?"
    r" ?(?:(?:UTC|GMT)?([+-])([01]?\d):?([0-5]\d)?(?: [A-Z]{3,5}| \(.*\)|\[.*)?|([A-Z]{1,5}))?)? ?",
    re.ASCII,
)
_MEANT_AS_TIME = re.compile(r"\d:\d\d:\d\d|^-?\d[\d.,]*(?:[eE][-+]?\d+)?$")


class Ambiguous(ValueError):
    """A time with two readings."""


class Times:
    """Reads those of one file. `examples` is shared by all files: a time with no zone, and one that is not in UTC."""

    def __init__(self, zone: tzinfo | None, order: str | None, unit: str | None, examples: dict[bool, str]) -> None:
        self._zone, self._order, self._unit, self._examples = zone, order, unit, examples
        self._has_epochs = self.took_for_utc = False
        self._minute = functools.lru_cache(4096)(self._written)  # A time then takes 2 us, and not 10.
        self.grain = DAY  # The finest that any was written to: the day, the minute, or 0 for seconds and below.

    def read(self, text: str) -> int:
        if not (parts := _AROUND_SECONDS.fullmatch(text[:200])):
            instant = self._number(text) if _NUMBER.fullmatch(text) else self._written(text)
        elif (instant := self._minute(f"{parts[1]}00{parts[4]}")) is not None:
            instant += int(parts[2] + (parts[3] or "")[:6].ljust(6, "0"))
        if instant is None or not 0 <= instant <= LAST_INSTANT:
            error = ValueError if _MEANT_AS_TIME.search(text[:200]) else Unreadable
            raise error(f"{quote(text)} is not a time from 1970 to 2150, such as 2026-01-15 09:30:00")
        return instant

    def _number(self, text: str) -> int | None:
        thousands = max(0, len(re.split("[.,]", text)[0]) - 9) // 3  # Of an epoch's units, in a second.
        instant = int(Decimal(text.replace(",", ".")).scaleb(_POWERS[self._unit] if self._unit else 6 - 3 * thousands))
        is_epoch, is_date = instant in _EPOCHS, not self._has_epochs and _COMPACT.match(text)
        if self._unit or (is_epoch and not is_date):
            self._has_epochs, self.grain = True, 0
            return instant
        if is_date and not is_epoch:
            return self._written(text)
        if self._has_epochs:
            raise Unreadable(f"the time {quote(text)} is cut short")
        raise Ambiguous(
            f"the time {quote(text)} is ambiguous. If it counts from some start, give its unit with --time-unit s, ms, "
            "us or ns. If it is a date, such as a spreadsheet's serial date, save it like 2026-01-15 09:30:00"
        )

    def _written(self, text: str) -> int | None:
        words = " ".join(text[:200].upper().strip("[]").split())
        found = _WRITTEN.fullmatch(words) or _WRITTEN.fullmatch(
            _COMPACT.sub(r"\1-\2-\3 ", _YEAR_LAST.sub(r"\1 \3 \2", words))
        )
        if not found or not (wall := _date(found.group(1, 2, 3), self._order)):
            return None
        hour, minute, second, fraction, half, sign, hours_ahead, minutes_ahead, name = found.groups("")[3:]
        if half == "A" and int(hour) > 12:
            return None
        self.grain = min(self.grain, 0 if second else _MINUTE if hour else DAY)
        hours = int(hour) % 12 + 12 * (half == "P") if half else int(hour or 0)
        wall += timedelta(0, hours * 3600 + int(minute or 0) * 60 + int(second or 0), int(fraction[:6].ljust(6, "0")))
        if sign:
            offset = (int(hours_ahead) * 60 + int(minutes_ahead or 0)) * (_MINUTE if sign == "+" else -_MINUTE)
        else:
            offset = self._offset(text, wall, name)
        if not self._zone and (offset or not (sign or name)):
            self._examples[bool(offset)] = text
            self.took_for_utc |= not offset
            if len(self._examples) > 1:
                bare, zoned = quote(self._examples[False]), quote(self._examples[True])
                raise Ambiguous(f"{bare} has no zone, though {zoned} has one; name its zone with --tz")
        return (wall - _EPOCH) // _MICROSECOND - offset

    def _offset(self, text: str, wall: datetime, name: str) -> int:
        """Of a time with no zone, or with only an abbreviation."""
        readings = [wall.replace(tzinfo=self._zone, fold=fold) for fold in (0, 1)] if self._zone else []
        offsets = {each.utcoffset() or timedelta() for each in readings if name in ("", each.tzname())}
        if len(offsets) > 1:
            cure = "log times with their offset, or leave that hour out"
            raise Ambiguous(f"the clocks of {self._zone} repeated or skipped {quote(text)}; {cure}")
        if not offsets and name and name not in _ZONES:
            raise Ambiguous(f"{name} in {quote(text)} does not name one zone; give the zone that uses it with --tz")
        return offsets.pop() // _MICROSECOND if offsets else _ZONES.get(name, 0) * 60 * _MINUTE


@functools.lru_cache(1024)
def _date(parts: tuple[str, ...], given: str | None) -> datetime | None:
    """`given` is the --date-order, which a date with a month's name or its year first may not need."""
    readings = {}
    for order in ("dmy", "mdy", "ymd"):
        day, month, year = (parts[order.index(letter)] for letter in "dmy")
        with suppress(ValueError):
            written = f"{year} {_MONTHS.get(month, month)} {day}"
            readings[order] = datetime.strptime(written, "%Y %m %d" if len(year) > 2 else "%y %m %d")
    if given in readings:
        return readings[given]
    if len(set(readings.values())) > 1:
        raise Ambiguous(f"the date {' '.join(parts)} has several readings; say --date-order {' or '.join(readings)}")
    if given and readings and len(parts[0]) < 4 and "".join(parts).isdecimal():
        raise Ambiguous(f"the date {' '.join(parts)} is not in the --date-order {given}")
    return next(iter(readings.values()), None)


def rough_time(text: str) -> int | None:
    """None if it is no time of day or epoch, and 0 if it would be one with some option."""
    if not re.search(r"\d:\d\d|\d{9}|\dT\d{4}", text[:200]):
        return None
    try:
        return Times(None, None, None, {}).read(text)
    except (ValueError, Unreadable) as problem:
        return 0 if isinstance(problem, Ambiguous) and not _NUMBER.fullmatch(text) else None
