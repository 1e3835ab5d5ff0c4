"""What `check` says of a policy that is well formed, and would not do what was meant."""

import pytest

from tidegate._cli import main

from tests.support.policies import admitted

RULE = '[[rule]]; name = "r"; limit = "2/hour"; '
PLANS = '[plans]; header = "X-Plan"; default = "free"; '
OVERRIDE = '[[override]]; rule = "r"; key = "192.0.2.1"; limit = "{}"; until = {}-01-01T00:00:00Z; '


@pytest.fixture
def check(path, capsys):
    def check(text):
        path.write_text('name = "test"\n' + text.replace("; ", "\n"))
        return main(["check", str(path)]), "".join(capsys.readouterr())

    return check


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        *[(f"{RULE}path = '{path}'", "as a list") for path in ("/a, /b", "/a /b", "/a,/b", "/a|/b")],
        *[
            (f"{RULE}path = '{path}'", "no regex")
            for path in ("/api/.*", "/api/.+", "/login$", r"/u/\d+", "/u/[id]", "/(a|b)", "/a(.:format)", "/f/*path")
        ],
        (RULE + 'path = "/login "', "the space"),
        (RULE + 'path = "/login#form"', "does not send"),
        (RULE + 'path = "/a/../b"', "dot segment"),
        ('exempt_paths = "/static/.*"; ' + RULE, "no regex"),
        (RULE + 'costs = { "POST /a " = 2 }', "the space"),
        (RULE + 'methods = "GET"; costs = { "POST /a" = 2 }', "add its method"),
        (RULE + 'methods = "WRITE"', "POST and PUT"),
        (RULE + 'methods = "websocket"', "starts with GET"),
        (RULE + 'host = ".example.com"', "*.example.com"),
        (RULE + 'addresses = "::ffff:10.0.0.0/104"', "in IPv4"),
        (RULE + 'key = "header:HTTP_X_API_KEY"', "as it is sent"),
        (RULE + 'headers = { X-A = "a " }', "the space"),
        (RULE + 'headers = { User-Agent = ".*bot.*" }', "no regex"),
        (RULE + 'headers = { X-A = "a", x-a = "b" }', "a list of values"),
        (RULE + 'headers = { X-A = "${SECRET}" }', "its digest"),
        (PLANS + 'keys.pro = "${SECRET}"; ' + RULE, "its digest"),
        (PLANS + 'keys.pro = ["a", ""]; ' + RULE, "take it out"),
        (RULE + "count_statuses = []", "leave the field out"),
    ],
)
def test_what_can_limit_nothing_is_an_error_with_the_cure(check, text, cure):
    status, said = check(text)
    assert status == 2 and cure in said


@pytest.mark.parametrize(
    ("written", "sent"),
    [(each, each) for each in ("/$metadata", "/Items(1)", "/a,b", "/my file", "/u/auth0|7", "/.env")]
    + [("/%2E*", "/.env"), ("/*.php", "/a.php"), ("/a%5B1%5D", "/a[1]")],
)
def test_odd_paths_that_are_real_are_limited(load, written, sent):
    assert admitted(3, load(f'name = "r"; limit = "2/hour"; path = "{written}"'), sent) == 2


def test_a_fingerprint_is_no_digest(load):
    fingerprint = "SHA256:uNiVztksCsDhcc0u9e8BujQXVUpKZIDTMczCvj3tD2s"
    plans = f'[plans]; header = "X-Key"; default = "free"; keys.pro = "{fingerprint}"; '
    policy = load(f'name = "r"; limit = "2/hour"; plans.pro = "4/hour"; headers.X-Key = "{fingerprint}"', top=plans)
    assert admitted(9, policy, x_key=fingerprint) == 4


@pytest.mark.parametrize(
    "text",
    [
        'exempt_paths = "/*"; ' + RULE,
        'exempt = "10.0.0.0/8"; ' + RULE + 'addresses = "10.1.0.0/16"',
        RULE + "cost = 0",
    ],
)
def test_a_rule_may_be_turned_off_on_purpose(check, text):
    assert check(text)[0] == 0


@pytest.mark.parametrize(
    ("limit", "is_fresh"),
    [
        ('"5/hour"', False),
        ('{ algorithm = "fixed-window", rate = "5/hour" }', False),
        ('"5/day"', True),
        ('{ algorithm = "token-bucket", rate = "5/hour" }', True),
    ],
)
def test_check_names_just_the_plans_that_give_a_fresh_budget(load, check, limit, is_fresh):
    policy = load(f'name = "r"; limit = "2/hour"; plans.pro = {limit}', top=PLANS)
    assert [admitted(9, policy), admitted(9, policy, x_plan="pro")] == [2, 5 if is_fresh else 3]
    status, said = check(f"{PLANS}{RULE}plans.pro = {limit}")
    assert (status, "the plan 'pro' gets a fresh budget" in said) == (0, is_fresh)


def test_check_compares_the_plans_of_a_rule_that_is_otherwise_unlimited(check):
    _, said = check(PLANS + '[[rule]]; name = "r"; limit = "unlimited"; plans = { a = "1/hour", b = "9/day" }')
    assert "the plan 'b'" in said and "the plan 'a'" not in said


def test_check_names_an_override_that_gives_a_fresh_budget_until_it_has_ended(check):
    assert "override 2 gets a" in check(RULE + OVERRIDE.format("9/day", 2001) + OVERRIDE.format("9/day", 2999))[1]
    assert "fresh" not in check(RULE + OVERRIDE.format("9/day", 2001) + OVERRIDE.format("9/hour", 2999))[1]
