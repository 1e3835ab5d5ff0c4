"""A line's client is read whole, or refused with the cause."""

import json

import pytest

from tests.support.logs import LOG, lines

LINE = '{} - - [05/Jan/2026:09:00:00 +0000] "GET / HTTP/1.1" 200 5 "-" "-"'
POLICY = 'name = "p"\n{}\n[[rule]]\nname = "r"\nlimit = "1/hour"'
LISTS = ["192.0.2.10", "192.0.2.10, 10.0.0.5", "192.0.2.10,10.0.0.5, fd00::1", "192.0.2.10:4000", "::ffff:192.0.2.10"]
FORMS = {
    "combined": (LINE, []),
    "vhost": ("shop.test " + LINE, []),
    "behind a prefix": ("Jan  5 10:00:00 web1 nginx: " + LINE, []),
    "header": (LINE.format("10.0.0.9") + ' "{}"', []),
    "header of a Unix peer": (LINE.format("unix:") + ' "{}"', []),
    "named header": (LINE.format("198.51.100.1") + ' "{}"', ["--key", "http_x_forwarded_for"]),
    "pattern": ("{} alice 1767603658", ["--format", "$remote_addr $user $msec"]),
    "pattern of the header": ("1767603658 {} 200", ["--format", "$msec $http_x_forwarded_for $status"]),
    "json": ('{{"ts": 1767603658, "ip": "{}"}}', []),
    "caddy": ('{{"ts":1767603658,"request":{{"remote_ip":"10.0.0.9","headers":{{"X-Forwarded-For":["{}"]}}}}}}', []),
    "csv": ('time,who\n1767603658,"{}"', ["--key", "who"]),
    "w3c": ("#Fields: date time c-ip X-Forwarded-For\n2026-01-05 09:00:00 10.0.0.9 {}", []),
}


def log_of(form, clients):
    return "".join(form.format(each.replace(" ", "+") if "#Fields" in form else each) + "\n" for each in clients)


def clients(result):
    (figures,) = result["rules"].values() if "rules" in result else [result["algorithms"]["sliding-log"]]
    return {each["key"]: each["requests"] for each in figures["top_clients"]}


@pytest.fixture
def under_policy(run, tmp_path):
    def under_policy(log, top="", options=()):
        (tmp_path / "p.toml").write_text(POLICY.format(top))
        return run(log, command="replay --policy p.toml --json", options=options)

    return under_policy


@pytest.mark.parametrize("name", FORMS)
def test_one_client_behind_private_proxies_is_one(run, name):
    form, options = FORMS[name]
    assert clients(run(log_of(form, LISTS), options=options)) == {"192.0.2.10": 5}


@pytest.mark.parametrize("name", FORMS)
def test_two_public_addresses_need_the_proxies_named(run, name):
    form, options = FORMS[name]
    log, private = log_of(form, ["192.0.2.10, 198.51.100.7, 10.0.0.5"] * 3), ["--trusted-proxies", "private"]
    assert "--trusted-proxies" in run(log, options=options)
    assert clients(run(log, options=options + private)) == {"198.51.100.7": 3}
    cdn = ["--trusted-proxies", "198.51.100.0/24"]
    assert clients(run(log, options=options + private + cdn)) == {"192.0.2.10": 3}


def test_a_public_peers_header_is_ignored_and_so_is_any_beside_a_named_key(run):
    assert clients(run(log_of(LINE.format("198.51.100.1") + ' "{}"', LISTS))) == {"198.51.100.1": 5}
    assert clients(run(log_of(FORMS["header"][0], LISTS), options=["--key", "remote_addr"])) == {"10.0.0.9": 5}


@pytest.mark.parametrize("top", ["", 'trusted_proxies = "private"'])
def test_a_policy_reads_a_list_too(under_policy, top):
    assert clients(under_policy(log_of(LINE, LISTS), top)) == {"192.0.2.10": 5}


def test_a_policy_groups_ipv6_by_its_own_prefix(under_policy):
    log = log_of(LINE, ["2001:db8:0:1::1", "2001:db8:0:2::1, 10.0.0.5"])
    assert clients(under_policy(log, "ipv6_prefix = 48")) == {"2001:db8::/48": 2}


def test_a_policy_that_cannot_know_the_clients_says_why(under_policy):
    trusting, forwarded = 'trusted_proxies = "10.0.0.9"', log_of(FORMS["header"][0], ["192.0.2.10"] * 2)
    assert clients(under_policy(forwarded, trusting)) == {"192.0.2.10": 2}
    assert "no trusted_proxies" in under_policy(forwarded)
    assert "no header x-forwarded-for" in under_policy(log_of(LINE, ["10.0.0.9"]), trusting)
    assert "no address" in under_policy(lines("{epoch},{ip}", "time,who\n"))
    assert clients(under_policy(lines("{epoch},{ip}", "time,ip\n"))) == {"192.0.2.1": 4}
    assert clients(under_policy(forwarded, options=["--key", "remote_addr"])) == {"10.0.0.9": 2}


@pytest.mark.parametrize("client", ["Mar", "192.000.002.001", "192.0.2.1 10.0.0.5", "192.0.2.1, 192.0.2.2 10.0.0.5"])
def test_what_is_no_address_is_refused(run, client):
    assert f"line 6: the client {client!r} is not an address" in run(LOG + LINE.format(client))


def test_a_host_name_is_a_client_and_an_address_may_be_a_virtual_host(run):
    assert clients(run(log_of(LINE, ["dialup.example.net"] * 3))) == {"dialup.example.net": 3}
    hosts = ["shop.test", "shop.test:443", "203.0.113.1", "_"]
    assert clients(run(log_of(LINE, [f"{host} 192.0.2.1" for host in hosts]))) == {"192.0.2.1": 4}


@pytest.mark.parametrize("nothing", ["", "-"])
def test_lines_with_no_key_are_never_one_client(run, under_policy, nothing):
    empty = lines("{epoch}," + nothing + ",x", "time,who,other\n")
    assert "its who is empty" in run(empty, options=["--key", "who"])
    assert "its who is empty" in under_policy(empty, options=["--key", "who"])
    result = run(empty + "1767603658,a,x\n" * 3, options=["--key", "who"])
    assert (result["skipped"], clients(result)) == (5, {"a": 3})


def test_columns_or_files_that_disagree_on_the_client_are_refused(run):
    assert "--key" in run(json.dumps({"ts": 1767603658, "remote_addr": "198.51.100.1", "client_ip": "192.0.2.1"}))
    assert "only some of the files" in run(LOG, '{"ts": 1767603658}')


def test_an_upstream_server_in_the_headers_place_is_not_taken_for_the_client(run):
    assert "upstream" in run(log_of(FORMS["header"][0], ["10.0.0.7:8000"]))


def test_traefiks_list_of_hosts_and_x_real_ip_are_read(run):
    traefik = '{{"time":1767603658,"DownstreamStatus":200,"ClientAddr":"10.0.0.9:80","ClientHost":"{}"}}'
    assert clients(run(log_of(traefik, LISTS[1:]))) == {"192.0.2.10": 4}
    real = '{{"ts":1767603658,"remote_addr":"10.0.0.9","http_x_real_ip":"{}"}}'
    assert clients(run(log_of(real, LISTS[:1] * 3))) == {"192.0.2.10": 3}


@pytest.mark.parametrize(
    "form",
    [
        *(LINE.format("10.0.0.9") + end for end in (" {}", ' 0.003 "{}"', ' xff="{}"', ' "for={}"')),
        '{{"ts": 1767603658, "ip": "10.0.0.9", "xff": "{}"}}',
    ],
)
def test_a_proxy_is_not_taken_for_the_clients_that_an_unknown_field_holds(run, under_policy, form):
    log = log_of(form, ["192.0.2.1", "2001:db8::1", "192.0.2.1"])
    assert "such as 192.0.2.1" in run(log) and "--key" in under_policy(log)
    assert clients(run(log, options=["--key", "ip" if "ts" in form else "remote_addr"])) == {"10.0.0.9": 3}


def test_private_clients_stand_beside_the_servers_address_and_versions(run):
    form = LINE.format("10.0.0.9")[:-3] + '"Chrome/{}.0.0.0" 203.0.113.1'
    assert clients(run(log_of(form, ["120", "121", "122"]))) == {"10.0.0.9": 3}
