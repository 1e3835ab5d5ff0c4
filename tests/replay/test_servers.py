"""`replay` on the logs that real servers write."""

import http.client
import json
import socket

import pytest

from tests.support.gateways import configured, envoy_extension, envoy_for
from tests.support.servers import Nginx, Site, eventually

pytestmark = pytest.mark.server


BUSY, QUIET = "127.0.0.2", "127.0.0.3"
POLICY = """
name = "shop"
[[rule]]
name = "cafe"
path = "/café"
methods = "POST"
limit = "3/day"
count_statuses = 200
"""
OWN_FORMAT = '$time_iso8601|$host|$remote_addr|$request_method $request_uri|$status|"$http_user_agent"|${request_time}s'
INGRESS = (
    '$remote_addr - $remote_user [$time_local] "$request" $status $body_bytes_sent "$http_referer" "$http_user_agent" '
    "$request_length $request_time [shop-80] [] $upstream_addr $upstream_response_length $upstream_response_time "
    "$upstream_status $request_id"
)


def nginx(site, log_format):
    own = f"log_format own '{log_format}';" if log_format else ""
    log = f"access_log /dev/stdout {'own' if own else 'combined'};"
    return Nginx(f"{own} server {{ listen PORT; {log} location / {{ proxy_pass {site.url}; }} }}")


def caddy(site, _):
    text = "{\nadmin off\n}\nhttp://:PORT {\nbind 127.0.0.1\nlog\nreverse_proxy " + site.url + "\n}\n"
    return configured("caddy run --config Caddyfile", "Caddyfile", text)


def traefik(site, log_format):
    flags = "--global.checknewversion=false --entrypoints.web.address=127.0.0.1:PORT --providers.file.filename=r.yml"
    router = {"rule": "PathPrefix(`/`)", "service": "shop"}
    routes = {"routers": {"shop": router}, "services": {"shop": {"loadBalancer": {"servers": [{"url": site.url}]}}}}
    return configured(f"traefik {flags} --accesslog.format={log_format}", "r.yml", json.dumps({"http": routes}))


def haproxy(site, log_format):
    lines = ["global", f"log stdout format {log_format} local0", "listen shop", "mode http", "log global"]
    lines += ["option httplog", "option dontlognull", "bind 127.0.0.1:PORT", "capture request header User-Agent len 50"]
    lines += [f"timeout {kind} 30s" for kind in ("connect", "client", "server")]
    return configured("haproxy -f conf", "conf", "\n".join([*lines, f"server one 127.0.0.1:{site.server_port}", ""]))


def envoy(site, log_format):
    access_log = [envoy_extension("access_loggers.stream.v3.StdoutAccessLog", **log_format)]
    return envoy_for({"app": site.server_port}, access_log=access_log)


ISTIO = (
    '[%START_TIME%] "%REQ(:METHOD)% %REQ(:PATH)% %PROTOCOL%" %RESPONSE_CODE% %RESPONSE_FLAGS% %RESPONSE_CODE_DETAILS% '
    '%CONNECTION_TERMINATION_DETAILS% "%UPSTREAM_TRANSPORT_FAILURE_REASON%" %BYTES_RECEIVED% %BYTES_SENT% %DURATION% '
    '%RESP(X-ENVOY-UPSTREAM-SERVICE-TIME)% "%REQ(X-FORWARDED-FOR)%" "%REQ(USER-AGENT)%" "%REQ(X-REQUEST-ID)%" '
    '"%REQ(:AUTHORITY)%" "%UPSTREAM_HOST%" %UPSTREAM_CLUSTER% %UPSTREAM_LOCAL_ADDRESS% %DOWNSTREAM_LOCAL_ADDRESS% '
    "%DOWNSTREAM_REMOTE_ADDRESS% %REQUESTED_SERVER_NAME% %ROUTE_NAME%\n"
)
ISTIO_JSON = {name: f"%{name.upper()}%" for name in ("start_time", "response_code", "downstream_remote_address")}
ISTIO_JSON |= {name: f"%REQ(:{name})%" for name in ("method", "path", "authority")}
CASES = {
    "combined": (nginx, None),
    "ingress-nginx": (nginx, INGRESS),
    "log_format": (nginx, OWN_FORMAT),
    "caddy": (caddy, None),
    "traefik": (traefik, "common"),
    "traefik-json": (traefik, "json"),
    "haproxy": (haproxy, "raw"),
    "haproxy behind syslog": (haproxy, "rfc3164"),
    "haproxy behind RFC 5424 syslog": (haproxy, "rfc5424"),
    "envoy": (envoy, {}),
    "istio": (envoy, {"log_format": {"text_format_source": {"inline_string": ISTIO}}}),
    "envoy-json": (envoy, {"log_format": {"json_format": ISTIO_JSON}}),
}


def send(port, sender, method, target):
    with socket.create_connection(("127.0.0.1", port), 30, (sender, 0)) as connection:
        head = f'{method} {target} HTTP/1.1\r\nHost: shop.test\r\nUser-Agent: a "b" [c]\r\nContent-Length: 0\r\n\r\n'
        connection.sendall(head.encode())
        with http.client.HTTPResponse(connection) as response:
            response.begin()
            return response.status


def log_of(start, log_format):
    """All that the server prints, start-up messages included, for five requests from BUSY and two from QUIET."""
    target = "/café?page=1" if start is nginx else "/caf%C3%A9?page=1"  # nginx takes raw bytes, and escapes them.
    with Site() as site, start(site, log_format) as server:
        eventually(lambda: send(server.port, "127.0.0.1", "GET", "/ready") == 200)
        for sender in [BUSY] * 5 + [QUIET] * 2:
            assert send(server.port, sender, "POST", target) == 200
        # A request is logged after its response, so the lines may come in any order.
        eventually(lambda: sum(BUSY in line or QUIET in line for line in server.log.splitlines()) == 7)
        return server.log


@pytest.mark.parametrize("name", CASES)
def test_its_log_is_read_with_no_option(run, tmp_path, name):
    log = log_of(*CASES[name])
    (tmp_path / "shop.toml").write_text(POLICY, "utf-8")
    options = ["--format", OWN_FORMAT] if name == "log_format" else []
    assert run(log, command="replay --limit 3/day", options=options).startswith(f"Format: {name.split()[0]}")
    rule = run(log, command="replay --policy shop.toml --json", options=options)["rules"]["cafe"]
    assert (rule["requests"], rule["clients"]) == (7, 2)
    assert rule["top_clients"] == [{"key": BUSY, "requests": 5, "refused": 2}]
