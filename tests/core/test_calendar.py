import pickle
import time
import uuid
from datetime import UTC, datetime, timedelta
from itertools import count, pairwise, takewhile
from zoneinfo import ZoneInfo

import pytest

from tidegate import FixedWindow, Limiter, ManualClock, Rate, SlidingLog


@pytest.mark.parametrize(
    ("rate", "tz", "start", "hours"),
    [
        ("2/day", "America/Los_Angeles", "2026-03-08T00:00-08:00", 23),
        ("2/day", "America/Los_Angeles", "2026-11-01T00:00-07:00", 25),
        ("2/day", "America/Santiago", "2026-09-06T01:00-03:00", 23),  # Midnight is skipped.
        ("2/day", "Australia/Lord_Howe", "2026-10-04T00:00+10:30", 23.5),
        ("2/week", "Europe/Berlin", "2026-03-23T00:00+01:00", 167),
        ("2/month", "Asia/Kolkata", "2028-02-01T00:00+05:30", 29 * 24),
        ("2/month", "UTC", "1970-01-01T00:00Z", 31 * 24),
        ("2/quarter", "Europe/Berlin", "2026-01-01T00:00+01:00", 90 * 24 - 1),
        ("2/year", "Asia/Kolkata", "2028-01-01T00:00+05:30", 366 * 24),
        ("2/100 years", "UTC", "1970-01-01T00:00Z", 36_525 * 24),
        ("2/30 days", "Asia/Tokyo", "1970-01-31T00:00+09:00", 30 * 24),
        ("2/24 hours", "America/Los_Angeles", "2026-03-08T00:00-08:00", 23),
        ("2/week", "UTC", "2026-03-23T00:00Z", 168),
    ],
)
def test_a_window_is_the_zones_own(make, clock, rate, tz, start, hours):
    limiter = make({"quota": FixedWindow(rate, tz=tz), "other": "9/s"})
    clock.set(datetime.fromisoformat(start).timestamp())
    assert limiter.hit().reset_after == hours * 3600
    clock.advance(hours * 3600 - 0.000001)
    assert limiter.hit() and limiter.hit().retry_after == 0.000001
    clock.advance(0.000001)
    assert limiter.hit().remaining == 1


def test_on_the_real_clock(store):
    reset = Limiter(FixedWindow("1/day", tz="Asia/Tokyo"), store=store, name=uuid.uuid4().hex).hit().reset_after
    assert datetime.fromtimestamp(time.time() + reset + 30, ZoneInfo("Asia/Tokyo")).strftime("%H:%M") == "00:00"


def test_the_worst_case_allows_for_a_short_day():
    assert [FixedWindow("5/day", tz=tz).worst_case(timedelta(1)) for tz in ("UTC", "Europe/Berlin")] == [10, 15]


@pytest.mark.parametrize(
    ("rate", "tz", "message"),
    [
        ("1/hour", "UTC", "a day, a week or a month"),
        *[("1/day", tz, "unknown time zone") for tz in ("PT", "../x", "", "Asia")],
    ],
)
def test_bad_calendars(rate, tz, message):
    with pytest.raises(ValueError, match=message):
        FixedWindow(rate, tz=tz)


# They change at midnight, just before it, by half an hour, by two hours, for Ramadan, and by a whole day.
ZONES = ["America/Havana", "America/Sao_Paulo", "America/Nuuk", "Australia/Lord_Howe", "Antarctica/Troll"]
ZONES += ["Africa/Casablanca", "Pacific/Apia"]
TIMES = [(0, 0, 0), (0, 30, 1), (2, 15, 0), (13, 40, 0), (23, 30, 0), (23, 30, 1)]  # With the fold.


def months_after(anchor, months):
    year, month = divmod(anchor.year * 12 + anchor.month - 1 + months, 12)
    last = datetime(year + (month == 11), (month + 1) % 12 + 1, 1) - timedelta(1)
    return anchor.replace(year, month + 1, min(anchor.day, last.day))


def check_against_zoneinfo(rate, anchor, first_year, last_year):
    clock, rate = ManualClock(), Rate(rate)
    limiter = Limiter(FixedWindow(rate, anchor=anchor), clock=clock)

    def nth(n):  # Adding to an aware datetime moves its wall time.
        return months_after(anchor, n * rate.months) if rate.months else anchor + n * timedelta(seconds=rate.period)

    first = (
        (datetime(first_year, 1, 9, tzinfo=UTC) - anchor).days * 86_400 // int(rate.period * 1.02 ** bool(rate.months))
    )
    walls = takewhile(lambda each: each.year <= last_year, map(nth, count(first)))
    starts = sorted({each.replace(fold=anchor.fold).timestamp() for each in walls if each.year >= first_year})
    assert len(starts) > 2
    for start, end in pairwise(starts):
        for now in (start, end - 1):
            clock.set(now)
            assert limiter.hit(int(now)).reset_after == end - now, (anchor, datetime.fromtimestamp(now, anchor.tzinfo))


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize("rate", ["1/day", "1/2 days", "1/week", "1/30 days", "1/month", "1/3 months", "1/year"])
def test_many_years_agree_with_zoneinfo(zone, rate):
    years = {"1/day": (2011, 2013), "1/2 days": (2023, 2025), "1/week": (2010, 2030)}.get(rate, (1990, 2060))
    if (zone, rate) == ("America/Nuuk", "1/week"):  # From slim zone files, zoneinfo misreads one Saturday hour of 2023.
        years = 2024, 2044
    for day, (hour, minute, fold) in enumerate(TIMES, 26):
        check_against_zoneinfo(rate, datetime(2027, 10, day, hour, minute, fold=fold, tzinfo=ZoneInfo(zone)), *years)


@pytest.mark.parametrize("rate", ["1/day", "1/week", "1/month"])
def test_both_ends_of_time(rate):
    for zone in ("Pacific/Kiritimati", "America/Adak"):
        anchor = datetime(2028, 2, 29, 23, tzinfo=ZoneInfo(zone))
        for now in (0, datetime(2150, 1, 1, tzinfo=UTC)):
            clock = ManualClock(now)
            wait = Limiter(FixedWindow(rate, anchor=anchor), clock=clock).hit().reset_after
            assert 0 < wait <= Rate(rate).period + 86_400 * (rate == "1/month")
            assert datetime.fromtimestamp(clock.now + wait, anchor.tzinfo).hour == 23


def test_a_calendar_of_days_is_small_enough_for_each_customer():
    assert len(FixedWindow("1/day", anchor=datetime(2027, 1, 1, 9, tzinfo=ZoneInfo("Europe/Berlin"))).edges()) < 10_000


@pytest.mark.parametrize(
    "text", ["1/month", "1/30d", "1/3 months", "1/90d", "1/12 months", "1/year", "1/0.5 years", "1/365d", "1/24h"]
)
def test_a_rate_prints_as_what_a_calendar_makes_of_it(text):
    assert str(Rate(text)) == str(pickle.loads(pickle.dumps(Rate(text)))) == text


def test_the_names_of_stored_state_stay():
    limits = [FixedWindow(rate, tz="UTC") for rate in ("1/30 days", "1/quarter", "1/year", "1/12 months")]
    assert list(Limiter(limits).limits) == ["month", "90d", "year", "360d"]


def test_only_a_calendar_takes_a_period_of_years():
    with pytest.raises(ValueError, match="366 days"):
        SlidingLog(FixedWindow("1/2 years", tz="UTC").rate)


def test_the_worst_case_of_a_year_or_a_quarter():
    assert [FixedWindow(rate, tz="UTC").worst_case() for rate in ("5/year", "5/quarter")] == [10, 10]
    assert FixedWindow("5/quarter", anchor=datetime(2027, 2, 1, tzinfo=UTC)).worst_case() == 15  # 89 days.
