"""A time is read whole, or refused with the cause."""

import json

import pytest

NINE = "2026-03-14T09:00:01+00:00"


def table(*times):
    return "time\n" + "".join(f'"{time}"\n' for time in times)


def refused(result):
    return result["algorithms"]["sliding-log"]["refused"]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        *[(text, "") for text in ("20260314090001", "20260314T090001Z", "20260314 090001", "20260314T100001+0100")],
        *[(text, "") for text in ("1773478801", "1773478801,5", "1773478801000", "1773478801000000000")],
        ("2026-03-14 01:00:01 PST", ""),
        ("2026-03-14 02:00:01 PDT", "--tz Europe/Berlin"),
        ("2026-03-14 17:00:01 PST", "--tz Asia/Manila"),
        ("2026-03-14 17:00:01 CST", "--tz Asia/Shanghai"),
        ("2026-03-14 14:30:01 IST", "--tz Asia/Kolkata"),
        ("2026-03-14 09:00:01 UTC", "--tz Asia/Tokyo"),
        ("2026-03-14 10:00:01.5 +0100 CET", ""),
        ("2026-03-14T10:00:01+01:00[Europe/Berlin]", ""),
        ("2026-03-14 05:30:01 -03:30", ""),
        ("2026-03-14 11:00:01 GMT+2", ""),
        ("Sat Mar 14 2026 10:00:01 GMT+0100 (Central European Standard Time)", ""),
        ("Sat Mar 14 10:00:01 CET 2026", ""),
        ("Sat, 14 Mar 2026 09:00:01 GMT", ""),
        ("Mar 14, 2026 @ 09:00:01.250", ""),
        ("March 13th, 2026 at 11:00:01 PM", "--tz Pacific/Honolulu"),
        ("3/14/2026 12:00:01 AM", "--tz Pacific/Gambier"),
        ("[14/Mar/2026:09:00:01 +0000]", ""),
        ("14.03.2026 09:00:01", ""),
        ("14-Mar-26 09:00:01", "--date-order dmy"),
        ("26-03-14 09:00:01", "--date-order ymd"),
        ("2026-03-14 09:00:01", "--date-order dmy"),
    ],
)
def test_each_spelling_is_one_instant(run, text, options):
    assert run(table(text), options=options.split())["start"] == NINE


@pytest.mark.parametrize(
    ("times", "options", "cause"),
    [
        (["0", "3000"], "", "--time-unit"),
        (["46095.375", "46095.376"], "", "serial date"),
        (["2026031409"], "", "ambiguous"),
        (["1.77348E+12"], "", "not a time"),
        (["900", "1,500"], "--time-unit ms", "line 3: '1,500'"),
        (["1773478801000"], "--time-unit s", "from 1970 to 2150"),
        (["20260314", "20260315"], "", "only dates"),
        (["2026-03-14", "2026-03-15"], "", "only dates"),
        (["3/14/2026 9:00", "3/14/2026 9:01"], "--limit 1/s", "no seconds"),
        (["09:00:00 PST"], "", "not a time"),
        (["2026-03-14 09:00:00 CST"], "", "--tz"),
        (["2026-03-14 09:00:00 IST"], "--tz Europe/Berlin", "does not name one zone"),
        (["2026-10-25 02:30:00"], "--tz Europe/Berlin", "repeated or skipped"),
        (["2026-03-29 02:30:00"], "--tz Europe/Berlin", "repeated or skipped"),
        (["14/Mar/2026:09:00:00 +0100", "2026-03-14 09:00:00"], "", "has no zone"),
        (["26-03-14 09:00:00"], "", "--date-order dmy or ymd"),
        (["01/02/2026 09:00:00", "13/02/2026 09:00:00"], "--date-order mdy", "not in the --date-order"),
        (["14 Mar 2026 09:00:00", "14 Mai 2026 09:00:00"], "", "line 3"),
        (["2026-03-14 13:00:00 AM"], "", "not a time"),
    ],
)
def test_a_time_that_would_be_a_guess_is_refused(run, times, options, cause):
    assert cause in run(table(*times), options=options.split())


def test_coarse_times_serve_a_limit_that_is_no_finer(run):
    assert refused(run(table(*["20260314"] * 3), command="replay --limit 2/day --json")) == 1
    assert refused(run(table(*["2026-03-14T09:00"] * 3))) == 1
    assert run(table("2026-03-14T09:00", NINE[:19]), command="replay --limit 1/s --json")["requests"] == 2


def test_an_abbreviation_settles_the_repeated_hour_and_a_short_year_its_century(run):
    result = run(table("2026-10-25 02:30:00 CEST", "2026-10-25 02:30:00 CET"), options=["--tz", "Europe/Berlin"])
    assert (result["start"], result["end"]) == ("2026-10-25T00:30:00+00:00", "2026-10-25T01:30:00+00:00")
    assert run(table("12/31/99 23:59:58"))["start"] == "1999-12-31T23:59:58+00:00"


def test_milliseconds_from_the_start(run):
    log = "".join(json.dumps({"timestamp": time}) + "\n" for time in range(0, 18_001, 3000))
    assert "--time-unit" in run(log, command="suggest")
    assert refused(run(log, command="replay --limit 3/minute --time-unit ms --json")) == 4
    assert run(log, command="suggest --time-unit ms --json")["limit"] == "7/minute"


@pytest.mark.parametrize(
    ("line", "pattern"),
    [
        ("2026-03-14 10:00:01 +0100 192.0.2.1", "$time $remote_addr"),
        ("2026-03-14 10:00:01 +0100 192.0.2.1", "$date $time $remote_addr"),
        ("2026-03-14 10:00:01 +0100 192.0.2.1", "$time $clock $zone $remote_addr"),
        ("192.0.2.1 [14/Mar/2026:10:00:01 +0100]", "$remote_addr [$time $zone]"),
        ("192.0.2.1 14/Mar/2026:10:00:01 +0100 GET", "$remote_addr $time_local $method"),
        ("192.0.2.1 2026-03-14T10:00:01+01", "$remote_addr $time_iso8601"),
        ("192.0.2.1 2026-03-14T01:00:01 PST", "$remote_addr $time_iso8601"),
        ("3/13/2026 11:00:01 PM -1000 192.0.2.1 POST", "$time $remote_addr $rest"),
        ("2026-03-14T09:00:01,200,192.0.2.1", "$time,$status,$remote_addr"),
        ('2026-03-14 09:00:01,250 INFO: 192.0.2.1:80 - "GET /" 200', '$time INFO: $remote_addr - "$request" $x'),
        ("2026-03-14T09:00:01Z 192.0.2.1 GET /", "$time $remote_addr $rest"),
    ],
)
def test_a_pattern_drops_no_part_of_a_time(run, line, pattern):
    result = run(f"{line}\n" * 3, options=["--format", pattern])
    assert (result["start"], result["algorithms"]["sliding-log"]["top_clients"][0]["key"]) == (NINE, "192.0.2.1")


def test_two_columns_of_different_times_need_a_choice(run):
    record = {"@timestamp": "2026-03-14T09:05:00Z", "time_local": "14/Mar/2026:09:00:01 +0000", "msec": "1773478801.5"}
    assert "--time" in run(json.dumps(record))
    assert run(json.dumps(record), options=["--time", "time_local"])["start"] == NINE
    assert run(json.dumps(record | {"@timestamp": NINE}))["start"] == NINE
    assert "--time" in run(json.dumps({"timestamp": 3000, "run_began": NINE}))


def test_cloudfronts_milliseconds(run):
    assert run('{"timestamp(ms)":"1773478801000","c-ip":"192.0.2.1","cs-uri-stem":"/"}')["start"] == NINE
    assert run("#Fields: timestamp(ms) c-ip\n1773478801000\t192.0.2.1")["start"] == NINE


SLOW = {
    "alb": 'h2 2026-03-14T09:05:01.2Z app/shop/1 192.0.2.1:4000 10.0.0.7:80 0.001 {took}.1 0.000 200 200 9 5 "GET '
    'https://shop.test:443/ HTTP/2.0" "-" - - arn "Root=1" "shop.test" "-" 0 2026-03-14T09:0{start}:01.1Z "forward"',
    "ingress-nginx": '192.0.2.1 - - [14/Mar/2026:09:05:01 +0000] "GET / HTTP/1.1" 200 5 "-" "-" 9 {took}.004 [shop]',
    "nginx-json": '{{"time_iso8601":"2026-03-14T09:05:01Z","remote_addr":"192.0.2.1","request_time":"{took}.004"}}',
    "caddy": '{{"ts":1773479101.5,"request":{{"remote_ip":"192.0.2.1"}},"duration":{took}.25}}',
    "iis": "#Fields: date time c-ip time-taken\n2026-03-14 09:05:01 192.0.2.1 {took}015",
    "cloudfront": "#Fields: date time x-edge-location c-ip time-taken\n2026-03-14\t09:05:01\tA\t192.0.2.1\t{took}.002",
}


@pytest.mark.parametrize("name", SLOW)
def test_slow_requests_that_end_together_count_from_their_arrival(run, name):
    log = "".join(SLOW[name].format(start=start, took=300 - 60 * start) + "\n" for start in range(5))
    result = run(log, command="replay --limit 3/minute --json")
    assert (result["start"], result["requests"], refused(result)) == (NINE, 5, 0)


def test_a_time_that_is_named_is_taken_as_it_stands(run):
    assert run(SLOW["ingress-nginx"].format(took=300), options=["--time", "time"])["start"].endswith("09:05:01+00:00")


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("$time $zone $user $rest", []),
        ("$timestamp $tz $user $rest", []),
        ("$at $offset $user $rest", ["--time", "at"]),
        ("$at $user $rest", ["--time", "at"]),
    ],
)
def test_a_zone_is_kept_and_moves_no_other_variable_whatever_the_time_is_called(run, pattern, options):
    log = "2026-03-14T10:00:01 +0100 alice GET /\n" * 3
    result = run(log, options=["--format", pattern, "--key", "user", *options])
    assert (result["start"], result["algorithms"]["sliding-log"]["top_clients"][0]["key"]) == (NINE, "alice")


@pytest.mark.parametrize(("name", "value"), [("Time zone", "Europe/Berlin"), ("zone", "+0100"), ("AM/PM", "PM")])
def test_a_part_of_the_time_in_a_column_of_its_own_is_not_dropped(run, name, value):
    log = f"time,{name}\n2026-03-14 10:00:01,{value}\n"
    assert f"holds, {value!r}" in run(log)
    assert run(log, options=["--tz", "Europe/Berlin"])["start"] == NINE
    assert run(log.replace("10:00:01", "09:00:01Z"))["start"] == NINE


@pytest.mark.parametrize("value", ["UTC", "eu-west-1a", "4096"])
def test_a_column_that_changes_no_time_is_no_error(run, value):
    assert run(f"time,zone\n2026-03-14 09:00:01,{value}\n")["start"] == NINE


@pytest.mark.parametrize("rest", ["MSK", "SAST", "p.m."])
def test_a_pattern_refuses_an_ending_that_it_cannot_read(run, rest):
    assert rest in run(f"192.0.2.1 2026-03-14 10:00:01 {rest} x\n", options=["--format", "$remote_addr $time $x"])


def test_a_date_with_midnight_added_does_not_replace_the_time_of_day(run):
    assert "not a time" in run("date,time\n2026-03-14 00:00:00,09:00:01\n")
    assert run("date,time\n2026-03-14 09:00:01,09:00:01\n")["start"] == NINE
    assert run("date,time\n2026-03-14 09:00:01,00:00:05\n", options=["--time", "date"])["start"] == NINE


def test_a_duration_with_a_decimal_comma(run):
    assert run("time_iso8601;request_time\n2026-03-14T09:00:04Z;3,001\n")["start"] == NINE
