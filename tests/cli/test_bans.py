"""Bans from the command line: ranges, reasons, and the list."""

import json
from datetime import UTC, datetime

import pytest

from tidegate import Policy
from tidegate._cli.cells import Named

from tests.support.policies import ask
from tests.support.servers import eventually

API = 'name = "api"; path = "/api"; key = "header:X-Key"; limit = "100/hour"'
PAGES = 'name = "pages"; path = "/pages"; limit = "100/hour"'
HOUR = "--for", "1h"


@pytest.fixture
def live(load, path, sqlite_url):
    def live(*rules, top=""):
        load(*rules, top=f'store = "{sqlite_url}?timeout=20"; {top}')
        return Policy.load(path)  # On the real clock, as the commands are.

    return live


@pytest.fixture
def listed(command):
    return lambda: [(ban["key"], ban["rule"], ban["reason"]) for ban in json.loads(command("bans", "--json"))]


def is_refused(*arguments, **options):
    decision = ask(*arguments, **options)
    return decision is not None and not decision


def test_an_address_is_refused_whatever_header_it_sends_and_whatever_path(live, command, listed):
    policy = live(API)
    assert command("ban", "192.0.2.1", *HOUR) == "banned 192.0.2.1 under the whole policy for 1 h\n"
    eventually(lambda: is_refused(policy, "/api", x_key="any"))
    assert is_refused(policy, "/elsewhere") and ask(policy, "/api", peer="192.0.2.2", x_key="any")
    assert listed() == [("192.0.2.1", None, "")]
    assert command("unban", "192.0.2.1") == "lifted the ban under the whole policy\n"
    eventually(lambda: ask(policy, "/api", x_key="any"))
    assert ask(policy, "/api") and not listed()


def test_a_range_under_one_rule(live, command, listed):
    policy = live(API, PAGES)
    assert "banned 192.0.2.0/24 under api" in command("ban", "192.0.2.0/24", "--rule", "api", *HOUR)
    eventually(lambda: is_refused(policy, "/api", x_key="any"))
    assert ask(policy, "/pages") and ask(policy, "/api", peer="192.0.3.1")
    assert listed() == [("192.0.2.0/24", "api", "")]
    assert "nothing to lift" in command("unban", "192.0.2.0/24", "--rule", "pages")
    assert "cleared the ban under api" in command("reset", "192.0.2.0/24")
    eventually(lambda: ask(policy, "/api", x_key="any"))


def test_a_range_is_not_refused_while_its_rule_is_a_shadow(live, command):
    live(API)
    command("ban", "192.0.2.0/24", "--rule", "api", *HOUR)
    assert not is_refused(live(API + "; shadow = true"), "/api", x_key="any")
    assert is_refused(live(API), "/api", x_key="any")


def test_an_ipv6_address_stands_for_its_client(live, command, listed):
    policy = live(API)
    command("ban", "2001:db8::1", *HOUR)
    eventually(lambda: is_refused(policy, "/api", peer="2001:db8::2", x_key="any"))
    assert listed() == [("2001:db8::/64", None, "")]
    command("unban", "2001:db8::3")
    assert not listed()


@pytest.mark.parametrize("action", ["unban", "reset"])
def test_an_address_inside_a_banned_range_is_said_to_stay_banned(live, command, action):
    policy = live(PAGES)
    command("ban", "192.0.2.0/24", *HOUR, "--reason", "scraping")
    command("ban", "192.0.2.1", *HOUR)
    assert "still refused by the ban on 192.0.2.0/24 under the whole policy" in command(action, "192.0.2.1")
    assert is_refused(policy, "/pages")
    assert "scraping" in command("inspect", "192.0.2.1")
    row = json.loads(command("inspect", "192.0.2.1", "--json"))["pages/hour"]
    assert (row["allowed"], row["ban_reason"]) == (False, "scraping") and row["blocked_for"] > 3500
    assert json.loads(command("inspect", "192.0.2.0/25", "--json"))["*"]["ban_reason"] == "scraping"


def test_what_is_exempt_or_a_proxy_is_pointed_out(live, command, listed):
    live(PAGES, top='exempt = ["10.1.0.0/16"]; trusted_proxies = ["10.2.0.1"]')
    assert "nothing was banned: the address is exempt" in command("ban", "10.1.2.3", *HOUR, status=2)
    assert not listed()
    said = command("ban", "10.0.0.0/8", *HOUR)
    assert "exempt: 10.1.0.0/16" in said and "10.2.0.1/32 is a trusted proxy" in said


def test_a_key_is_banned_under_an_unlimited_override_and_after_it(live, command):
    override = '[[override]]; rule = "api"; key = "vip"; limit = "unlimited"; until = 2999-01-01T00:00:00Z'
    policy = live(f"{API}; {override}")
    command("ban", "vip", *HOUR)
    eventually(lambda: is_refused(policy, "/api", x_key="vip"))
    assert is_refused(live(API.replace("hour", "second")), "/api", x_key="vip")


def test_unban_takes_every_key_that_is_listed_even_once_its_rule_is_gone(live, command, listed):
    login = 'name = "login"; path = "/in/*"; key = ["ip", "path"]; limit = "1/hour"; ban = "2 hours"'
    policy = live(API, login)
    assert [bool(ask(policy, "/in/a")) for _ in range(2)] == [True, False]
    command("ban", "secret", *HOUR, "--reason", "leaked")
    (by_hand, automatic) = listed()
    assert by_hand[0].startswith("sha256:") and by_hand[1:] == ("api", "leaked")
    assert automatic == ("192.0.2.1 /in/a", "login", "over the limit login/hour")
    until = datetime.fromisoformat(json.loads(command("bans", "--json"))[0]["until"])
    assert 3500 < (until - datetime.now(UTC)).total_seconds() <= 3600
    live(PAGES)
    for key, rule, _ in listed():
        assert f"lifted the ban under {rule}" in command("unban", key)
    assert command("bans") == "nobody is banned\n"
    assert ask(live(API), "/api", x_key="secret")


def test_unban_under_one_rule_leaves_the_others(live, command, listed):
    live(API, API.replace("api", "other"))
    command("ban", "secret", *HOUR)
    command("unban", "secret", "--rule", "api")
    assert [rule for _, rule, _ in listed()] == ["other"]


def test_a_shorter_ban_says_that_the_longer_stands(live, command):
    live(PAGES)
    command("ban", "192.0.2.1", "--for", "2h")
    assert "an earlier ban is longer" in command("ban", "192.0.2.1", *HOUR)


def test_a_reason_stays_text(live, command, listed):
    live(PAGES)
    command("ban", "192.0.2.1", *HOUR, "--reason", reason := "[bold]\x1b[31m\nforged %s")
    assert listed()[0][2] == reason
    for said in command("bans"), command("inspect", "192.0.2.1"):
        assert "[bold]" in said and "\x1b" not in said and "\nforged" not in said


def test_a_banned_address_is_also_in_the_cells_that_older_workers_read(live, command, path):
    def blocked():
        cells = Named(path, ["192.0.2.1"], "pages").cells
        return [status.blocked_for > 3500 for cell in cells for _, status in cell.statuses()]

    live(PAGES)
    command("ban", "192.0.2.1", *HOUR)
    assert blocked() == [True]
    command("unban", "192.0.2.1")
    assert blocked() == [False]
