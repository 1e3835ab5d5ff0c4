import json

import pytest

from tidegate._cli import main

LOG = "".join(
    f'{address} - - [05/Jan/2026:{time}] "GET / HTTP/1.1" 200 5 "-" "agent"\n'
    for address, time in [
        ("192.0.2.1", "09:01:01 +0000"),
        ("192.0.2.1", "10:00:58 +0100"),
        ("192.0.2.1", "09:00:59 +0000"),
        ("192.0.2.1", "09:01:02 +0000"),
        ("2001:db8::1", "09:01:02 +0000"),
    ]
)


@pytest.fixture
def run(tmp_path, capsys):
    def run(text, *options):
        (tmp_path / "input").write_text(text)
        status = main(["replay", str(tmp_path / "input"), "--limit", "2/minute", *options])
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in options else out

    return run


def test_an_access_log_is_sorted_and_keyed_by_address(run):
    result = run(LOG + "garbage\n", "--json")
    assert (result["requests"], result["skipped"]) == (5, 1)
    assert result["algorithms"]["sliding-log"] == {"allowed": 3, "refused": 2, "peak": 2}
    assert result["algorithms"]["fixed-window"] == {"allowed": 5, "refused": 0, "peak": 4}
    assert "fixed-window               5           0             4" in run(LOG)


def test_a_table_with_keys_and_costs(run):
    table = "\ufeffTime,User,Size\r\n2026-01-05 09:00:00.1234567,a,2\r\n\r\n1767603601,a,1\r\n1767603601,b,1\r\n"
    assert run(table, "--key", "user", "--cost", "size", "--json")["algorithms"]["sliding-log"]["allowed"] == 2


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", [], "empty"),
        ("a,b\n1,2\n", [], "--time"),
        ("time\n1\n", ["--key", "x"], "no column 'x'"),
        ("time\nx\n", [], "line 2"),
    ],
)
def test_errors_name_the_cause(run, text, options, message):
    assert message in run(text, *options)
