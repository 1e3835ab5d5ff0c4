"""Whatever reaches a handler has met that handler's rule, under the right key.

Seeded spellings go as raw bytes to real servers, first from an exempt client. Those that reach a handler go again from
a client that has used up that handler's rule, and must be refused. TIDEGATE_FUZZ multiplies their number.
"""

import contextlib
import os
import random
import re
import socket

import pytest

from tests.support import ROOT
from tests.support.servers import Nginx, Program, eventually

pytestmark = pytest.mark.server


ROUNDS = 150 * int(os.environ.get("TIDEGATE_FUZZ", "1"))
DOCS = (ROOT / "docs/server.md").read_text()
POLICY = """
name = "spellings"
trusted_proxies = ["127.0.0.1"]
forwarded_header = "HEADER"
exempt = ["192.0.2.1"]
exempt_paths = ["/static/*", "/public/{name}"]
[[rule]]
name = "login"
path = "/login"
methods = "POST"
limit = "1/day"
[[rule]]
name = "report"
path = "/report"
key = ["ip", "path", "method"]
limit = "1/day"
[[rule]]
name = "posts"
path = "/users/{id}/posts"
key = ["ip", "param:id"]
limit = "1/day"
"""
PATHS = {"login": "/login", "report": "/report", "posts": "/users/7/posts"}
STARTS = ["/", "/api", "/.", "/static/..", "/static/%2e%2e", "http://h", "HTTP://h:1", "//h", "/%2F"]
ENDS = ["#x", "#", "#/../static/a", "%0A", "%0a?a", "%0D", "/", "/.", ";x", "?a#b", "#a?b", "%20", "%00", "\t", "%23"]
MOUNTS = ["/static", "/static/", "/static/a", "/public", "/other", "/stat"]
CLAIMS = ["198.51.100.1", "192.0.2.1", "unknown", '"', '\\"', "for=192.0.2.1", 'for="192.0.2.1', "[::1", ",", "é"]
PAIRS = ['host="x;for=198.51.100.1;"', 'host="a,for=192.0.2.1"', r'ext="\";for=192.0.2.1;\\"', "proto=https", "by=_a"]


def respell(dice, path):
    """A method, a target and any further header lines."""
    lines = []
    for _ in range(dice.choice([0, 1, 1, 1, 2])):
        place = dice.randrange(1, len(path))
        match dice.randrange(8):
            case 0 | 1:
                path = dice.choice(STARTS) + path
            case 2 | 3 | 4:
                path += dice.choice(ENDS)
            case 5:
                path = f"{path[:place]}%{ord(path[place]):02x}{path[place + 1 :]}"
            case 6:
                path = path.replace(*dice.choice([("/", "//"), ("/", "\\"), ("/7", "/007"), ("o", "\to")]), 1)
            case 7 if not lines:
                lines.append(f"SCRIPT_NAME: {(mount := dice.choice(MOUNTS))}")
                path = mount + path
    return dice.choice(["POST"] * 9 + ["post"]), path, lines


def forwarded(dice, header, address):
    """What a client made up, and then what a proxy appended."""
    entry = dice.choice([address, f"{address}:4711", f"::ffff:{address}", f"[::ffff:{address}]:80"])
    if header == "Forwarded":
        pairs = [f'{dice.choice(["for", "For"])}="{entry}"', *dice.sample(PAIRS, dice.randrange(3))]
        entry = ";".join(dice.sample(pairs, len(pairs)))
    entries = [*dice.sample(CLAIMS, dice.randrange(3)), entry]
    return f"{header}: " + dice.choice([",", ", ", f"\r\n{header}: "]).join(entries)


def send(port, method, target, lines):
    """The status, and the handler that answered."""
    head = [f"{method} {target} HTTP/1.1", "Host: h", "Connection: close", "Content-Length: 0", *lines, "", ""]
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall("\r\n".join(head).encode())
        reply = b""
        with contextlib.suppress(ConnectionResetError):
            while chunk := connection.recv(65536):
                reply += chunk
    handler = re.search(rb"handler (\w+)", reply)
    return int(reply[9:12] or 0), handler and handler[1].decode()


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spellings")
    for header in ("Forwarded", "X-Forwarded-For"):
        (folder / header).write_text(POLICY.replace("HEADER", header))
    uvicorn = [
        "uvicorn",
        "tests.support.spelling_apps:asgi_app",
        "--port",
        "PORT",
        "--no-proxy-headers",
        "--lifespan",
        "off",
    ]
    commands = {
        "h11": [*uvicorn, "--http", "h11"],
        "httptools": [*uvicorn, "--http", "httptools"],
        "gunicorn": ["gunicorn", "tests.support.spelling_apps:wsgi_app", "--bind", "127.0.0.1:PORT"],
        "serve": ["tidegate", "serve", folder / "X-Forwarded-For", "--port", "PORT"],
    }
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with contextlib.ExitStack() as stack:
        ports = {
            name: stack.enter_context(Program(*words, POLICY=str(folder / "Forwarded"), PYTHONPATH=search_path)).port
            for name, words in commands.items()
        }
        config = re.search(r"```nginx\n(.*?)```", DOCS, re.DOTALL)[1].replace("listen 80", "listen PORT")
        config = config.replace("timeout 1s", "timeout 30s")  # After that, nginx lets a request pass unasked.
        for name in ("h11", "httptools", "gunicorn"):
            own = re.sub(
                r":(8080|8000)", lambda port, name=name: f":{ports['serve' if port[1] == '8080' else name]}", config
            )
            ports[f"nginx-{name}"] = stack.enter_context(Nginx(own)).port
        yield ports


SITES = [
    *[(server, app) for server in ("h11", "httptools") for app in ("fastapi", "prefixed", "django")],
    *[("gunicorn", app) for app in ("flask", "django")],
    ("nginx-h11", "bare-fastapi"),
    ("nginx-httptools", "bare-fastapi"),
    ("nginx-gunicorn", "bare-flask"),
    ("nginx-gunicorn", "bare-django"),
]


@pytest.mark.parametrize(("server", "app"), SITES)
def test_whatever_reaches_a_handler_has_met_its_rule(ports, server, app):
    dice, port = random.Random(f"{server} {app}"), ports[server]
    header = "X-Forwarded-For" if server.startswith("nginx") else "Forwarded"
    client = f"203.0.113.{SITES.index((server, app)) + 1}"

    def plainly(address):
        return [f"X-App: {app}", f"{header}: {'for=' * (header == 'Forwarded')}{address}"]

    eventually(lambda: send(port, "POST", "/login", plainly("192.0.2.1")) == (200, "login"))
    for name, path in PATHS.items():
        assert [send(port, "POST", path, plainly(client)) for _ in range(2)] == [(200, name), (429, None)]

    reached, passed = set(), []
    for _ in range(ROUNDS):
        method, target, lines = respell(dice, dice.choice(list(PATHS.values())))
        if send(port, method, target, [*lines, *plainly("192.0.2.1")])[1]:
            reached.add(target)
            lines += [f"X-App: {app}", forwarded(dice, header, client)]
            if (answer := send(port, method, target, lines)) != (429, None):
                passed.append((answer, method, target, lines))
    assert passed == []
    assert len(reached) > 15
