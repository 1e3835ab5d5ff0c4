"""With no store, the workers of one server share their limits, and leave nothing behind."""

import os
import re
import shutil
import signal
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tidegate._stores.shm import path_of

from tests.support.http import storm
from tests.support.servers import ROOT, Nginx, Program, eventually, run_python

pytestmark = pytest.mark.process

ROUTES = {"fastapi": "\napp.get('/')(lambda: 'ok')", "flask": "\napp.add_url_rule('/', 'home', lambda: 'ok')"}
DJANGO_ROUTE = """
from django.core.wsgi import get_wsgi_application
settings.ALLOWED_HOSTS = ["*"]
urlpatterns.append(path("", lambda request: HttpResponse("ok")))
app = get_wsgi_application()
"""
APP = """
import os
from flask import Flask, request
from tidegate import Limiter, Policy
from tidegate.web import enforce
from tidegate.web.flask import rate_limit

app = Flask(__name__)
shared, later, alone = Limiter("5/hour"), Limiter("5/hour"), Limiter("5/hour", store="memory://")
shared.block("blocked", "1 hour", reason="at start-up")
tenants = {}

def route(name, view):
    app.add_url_rule("/" + name, name, view)

route("pid", lambda: str(os.getpid()))
route("shared", rate_limit(shared)(lambda: "ok"))
route("direct", lambda: str(shared.peek("127.0.0.1").remaining))
route("blocks", lambda: [each.reason for each in shared.blocks()])
route("later", lambda: str(enforce(request, later)))
route("alone", rate_limit(alone)(lambda: "ok"))
route("policy", rate_limit(Policy.load(os.path.join(os.path.dirname(__file__), "policy.toml")))(lambda: "ok"))
for name in ("twin", "other-twin"):
    route(name, rate_limit("5/hour")(lambda: "ok"))
route("tenant", lambda: str(enforce(request, tenants.setdefault(request.args["id"], Limiter("5/hour")))))
"""
GUNICORN = "gunicorn -b 127.0.0.1:PORT --no-control-socket"
UWSGI = "uwsgi --http-socket 127.0.0.1:PORT -M -p 3 --die-on-term -H PREFIX"
SERVERS = {
    "uvicorn": ("fastapi", "uvicorn app:app --port PORT --workers 3"),
    "uvicorn.run": ("fastapi", "python -m app PORT"),
    "gunicorn": ("django", f"{GUNICORN} -w 3 app:app"),
    "gunicorn, preloaded": ("flask", f"{GUNICORN} -w 3 --preload --max-requests 7 app:app"),
    "gunicorn with uvicorn": ("fastapi", f"{GUNICORN} -w 3 -k uvicorn.workers.UvicornWorker app:app"),
    "hypercorn": ("fastapi", "hypercorn -b 127.0.0.1:PORT -w 3 app:app"),
    "granian": ("fastapi", "granian --interface asgi --port PORT --workers 3 app:app"),
    "uWSGI": ("flask", f"{UWSGI} -w app:app"),
    "uWSGI, lazy": ("django", f"{UWSGI} --lazy-apps -w app:app"),
}
RUN = """
if __name__ == "__main__":
    import sys, uvicorn
    uvicorn.run("__main__:app", port=int(sys.argv[1]), workers=3)
"""


def quick_start(framework):
    """The page's first example, without the lines that try it."""
    page = (ROOT / "docs" / f"{framework}.md").read_text("utf-8")
    code = re.search(r"```python\n(.*?)\n(```|client = |assert )", page, re.DOTALL)[1]
    assert "store" not in code and "100/minute" in code
    return code.replace("100/minute", "10/hour") + ROUTES.get(framework, DJANGO_ROUTE) + RUN


@contextmanager
def running(code, command, folder):
    (folder / "app.py").write_text(code)
    (folder / "policy.toml").write_text('name = "shop"\n[[rule]]\nname = "all"\nlimit = "5/hour"')
    search_path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    with Program(*command.replace("PREFIX", sys.prefix).split(), PYTHONPATH=search_path) as server:
        yield server


def files_of(server):
    stem = Path(path_of("workers-"))
    return list(stem.parent.glob(f"{stem.name.partition('workers-')[0]}workers-*-{server.process.pid}.table*"))


@pytest.mark.parametrize("name", SERVERS)
def test_the_quick_start_is_exact(name, tmp_path):
    framework, command = SERVERS[name]
    program = command.split()[0]
    if program in ("granian", "uwsgi") and not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    with running(quick_start(framework), command, tmp_path) as server:
        assert storm(server.url, 90) == {200: 10, 429: 80}
        assert files_of(server)  # The workers that have not answered yet would count there too.
    eventually(lambda: not files_of(server))


def test_what_is_shared_and_what_is_not(tmp_path):
    with (
        running(APP, f"{GUNICORN} -w 1 app:app", tmp_path) as server,
        running(APP, f"{GUNICORN} -w 1 app:app", tmp_path) as other,
        httpx.Client(base_url=server.url, timeout=30) as client,
    ):
        paths = ["/shared", "/later", "/policy", "/twin", "/other-twin", "/alone"]

        def admitted():
            return [Counter(client.get(path).status_code for _ in range(4))[200] for path in paths]

        assert admitted() == [4] * 6
        os.kill(worker := int(client.get("/pid").text), signal.SIGKILL)
        eventually(lambda: server.log.count("Booting worker") == 2)
        assert int(client.get("/pid").text) != worker
        assert client.get("/direct").text == "1"
        assert admitted() == [1, 1, 1, 1, 1, 4]
        assert client.get("/blocks").json() == ["at start-up"]
        assert storm(other.url + "/shared", 6) == {200: 5, 429: 1}
        assert [client.get("/tenant", params={"id": each}).status_code for each in "ab"] == [200, 500]
        assert "workers cannot tell which" in server.log


def test_the_next_server_removes_what_a_killed_one_left(tmp_path):
    litter = [Path(path_of(f"workers-0-{os.getpid()}.table") + end) for end in ("", "+lock")]
    for path in litter:
        path.touch(0o600)
    with running(APP, f"{GUNICORN} app:app", tmp_path) as server:
        assert httpx.get(server.url + "/shared", timeout=30).status_code == 200
    assert not any(path.exists() for path in litter)


# Another worker takes its step just before this one's first lock of that kind.
OVERTAKEN = """
import fcntl, os, sys
from tidegate._limiter import workers
from tidegate._stores.shm import path_of

server, flock = os.getpid(), fcntl.flock
path = path_of(f"workers-{os.stat('/proc/self/ns/pid').st_ino}-{server}.table")

def sweep():
    workers._remove_litter(path)

def start():
    workers.table_of(server)

def overtaken(file, kind):
    if kind & getattr(fcntl, sys.argv[1]):
        fcntl.flock = flock
        other()
    flock(file, kind)

own, other = (start, sweep) if sys.argv[1] == "LOCK_SH" else (sweep, start)
if own is sweep:  # A killed server with the same id has left this.
    os.close(os.open(path + "+lock", os.O_CREAT, 0o600))
fcntl.flock = overtaken
own()
print(fcntl.flock is flock, os.path.exists(path), os.path.exists(path + "+lock"))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the table's name has Linux's namespace in it")
@pytest.mark.parametrize("lock", ["LOCK_SH", "LOCK_EX"])
def test_workers_that_start_together_do_not_take_a_live_table_for_litter(lock):
    assert run_python(OVERTAKEN, lock) == "True True True"


@pytest.mark.parametrize("framework", ["fastapi", "flask", "django"])
def test_behind_nginx_it_names_the_line_that_makes_it_exact(framework, tmp_path):
    def behind_nginx(code, ask):
        # By itself, uvicorn applies the header of a proxy on loopback. Here it is told to trust some other.
        uvicorn = f"{SERVERS['uvicorn'][1]} --forwarded-allow-ips 192.0.2.1"
        with running(code, uvicorn if framework == "fastapi" else f"{GUNICORN} -w 2 app:app", tmp_path) as server:
            location = f"proxy_pass {server.url}; proxy_set_header X-Forwarded-For $http_x_client;"
            with Nginx(f"server {{ listen PORT; location / {{ {location} }} }}") as nginx:
                return [storm(nginx.url, ask, headers={"X-Client": f"203.0.113.{n}"}) for n in (1, 2)], server.log

    code = quick_start(framework)
    statuses, log = behind_nginx(code, 1)
    assert statuses == [{500: 1}] * 2
    proxies = re.search(r"trusted_proxies=(\[.*?\])", log)[1]
    cured = code.replace("install(app, site", f"install(app, site, trusted_proxies={proxies}")
    cured = re.sub(r"(add_middleware\(RateLimitMiddleware, .*)\)", rf"\1, trusted_proxies={proxies})", cured)
    cured = cured.replace("TIDEGATE={", f"TIDEGATE={{'trusted_proxies': {proxies}, ")
    assert behind_nginx(cured, 15)[0] == [{200: 10, 429: 5}] * 2
