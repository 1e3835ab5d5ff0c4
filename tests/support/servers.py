"""Real servers on loopback, started and stopped by the tests."""

import contextlib
import glob
import http.server
import itertools
import json
import os
import queue
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import redis
import redis.asyncio

from tests.support import ROOT

RIGHTS = "~tidegate:* +evalsha +eval +time +get +set +hget +hset +hdel +pexpireat +unlink"  # The documented ACL.
CELLS = "tidegate:{[^%]*"  # The keys in Redis that are not blobs.
KILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # On Windows, that kills.


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing, and CI skips nothing")
    pytest.skip(f"{what} is missing")


def find(program):
    folders = [os.path.dirname(sys.executable), os.environ["PATH"], "/usr/sbin"]
    folders += glob.glob("/usr/lib/postgresql/*/bin")
    return shutil.which(program, path=os.pathsep.join(folders)) or missing(program)


# They are below the range that outgoing connections take theirs from, so that one stays free across a restart. Each of
# pytest's workers has its own, and goes through them in turn, so that none is given out twice before it is bound.
_FIRST_PORT = 12_000 + 2500 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw7")[2:]) % 8)
_turns = itertools.count(random.SystemRandom().randrange(2500))


def free_port():
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", _FIRST_PORT + next(_turns) % 2500))
            return probe.getsockname()[1]


def eventually(condition, patience=30):
    """Waits for something that another process or thread does."""
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


class Server:
    """A process that listens on a port and keeps its files in a folder of its own."""

    frozen_count = 0

    def __init__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="tidegate-"))
        self.environment = {}
        self.account = {}  # Arguments of Popen, to run it as another user.
        self.process = None

    def start(self):
        with open(self.folder / "log", "ab") as log:
            options = {"cwd": self.folder, "stdout": log, "stderr": log, "env": os.environ | self.environment}
            self.process = subprocess.Popen(self.command(), **options, **self.account)
        eventually(self.is_listening)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def is_listening(self):
        assert self.process.poll() is None, self.log
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self, how=signal.SIGTERM):
        if self.process:
            self.process.send_signal(how)
            self.process.wait(30)

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        Server.frozen_count += 1
        try:
            yield
        finally:
            Server.frozen_count -= 1
            self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)


class Redis(Server):
    def __init__(self, *lines, program="redis-server", flags=(), password=None):
        self.program, self.flags, self.password = find(program), flags, password
        lines += (f"requirepass {password}",) if password else ()
        super().__init__()
        self.url = f"redis://127.0.0.1:{self.port}"
        (self.folder / "conf").write_text("\n".join([f"port {self.port}", "bind 127.0.0.1", 'save ""', *lines, ""]))

    def command(self):
        return [self.program, str(self.folder / "conf"), *self.flags]

    def stop(self, how=KILL):
        super().stop(how)

    def __call__(self, *words):
        with redis.Redis("127.0.0.1", self.port, password=self.password, protocol=2) as client:
            client.response_callbacks.clear()
            return client.execute_command(*words)


@contextlib.contextmanager
def cluster(*lines, masters=3):
    with contextlib.ExitStack() as stack:
        buses = [free_port() for _ in range(masters)]
        nodes = [stack.enter_context(Redis("cluster-enabled yes", f"cluster-port {bus}", *lines)) for bus in buses]
        for number, node in enumerate(nodes):
            node("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            node("CLUSTER", "ADDSLOTSRANGE", 16384 * number // masters, 16384 * (number + 1) // masters - 1)
        for node in nodes[1:]:
            node("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
        # Where full coverage is not required, a node is "ok" before it has heard of every slot.
        ready = {b"cluster_state:ok", b"cluster_slots_ok:16384"}
        eventually(lambda: all(ready <= set(node("CLUSTER", "INFO").split()) for node in nodes))
        yield nodes


def sentinel_for(master, *lines, host="127.0.0.1", port=None, **options):
    """It calls the service "main"."""
    watch = [f"sentinel monitor main {host} {port or master.port} 1"]
    watch += [f"sentinel auth-pass main {master.password}"] if master.password else []
    return Redis(*watch, *lines, flags=["--sentinel"], **options)


class Twemproxy(Server):
    def __init__(self, shards, **settings):
        self.program = find("nutcracker")
        super().__init__()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.configure(shards, **settings)

    def configure(self, shards, **settings):
        settings |= {"listen": f"127.0.0.1:{self.port}", "redis": True}
        lines = ["pool:", *(f"  {name}: {json.dumps(value)}" for name, value in settings.items()), "  servers:"]
        lines += [f"    - 127.0.0.1:{shard.port}:1 shard{number}" for number, shard in enumerate(shards)]
        (self.folder / "conf").write_text("\n".join([*lines, ""]))

    def command(self):
        stats = ["--stats-addr=127.0.0.1", f"--stats-port={free_port()}"]
        return [self.program, "--conf-file=conf", "--output=log", *stats]


UNSANITIZED = ["env", "-u", "LD_PRELOAD"]  # PostgreSQL hangs as it starts under scripts/sanitize's ASan.
AS_NOBODY = ["-u", "nobody"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []  # For servers that refuse root.


class Postgres(Server):
    """`url` is for the role "app", which owns the database "shop". Calling it runs SQL there as the superuser."""

    def __init__(self, **settings):
        self.program, initdb = find("postgres"), find("initdb")
        super().__init__()
        self.url = f"postgresql://app:hunter2@127.0.0.1:{self.port}/shop"
        self.settings = {"fsync": "off", "shared_buffers": "32MB", "unix_socket_directories": self.folder} | settings
        if AS_NOBODY:
            import pwd

            nobody = pwd.getpwnam("nobody")
            self.account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self.own(self.folder)
        options = (
            "data --no-sync --username=admin --locale=C --encoding=UTF8 --auth-local=trust --auth-host=scram-sha-256"
        )
        command = [*UNSANITIZED, initdb, *options.split()]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True, **self.account)

    def own(self, path):
        if self.account:
            os.chown(path, self.account["user"], self.account["group"])

    def command(self):
        settings = self.settings | {"port": self.port, "listen_addresses": "127.0.0.1"}
        return [*UNSANITIZED, self.program, "-D", "data", *(f"--{name}={value}" for name, value in settings.items())]

    def is_listening(self):
        import psycopg

        with contextlib.suppress(psycopg.OperationalError):
            return super().is_listening() and self("SELECT 1", database="postgres")

    def __enter__(self):
        super().__enter__()
        self("CREATE ROLE app LOGIN PASSWORD 'hunter2'", database="postgres")
        self("CREATE DATABASE shop OWNER app", database="postgres")
        return self

    def stop(self, how=signal.SIGINT):
        super().stop(how)

    @contextlib.contextmanager
    def frozen(self):
        """Each session is a child of the server. They are listed once it is frozen, when no more can start."""

        def send(number):
            for pid in sessions:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

        with super().frozen():
            rows = subprocess.check_output(["ps", "-A", "-o", "pid=", "-o", "ppid="], text=True).splitlines()
            sessions = [int(pid) for pid, parent in map(str.split, rows) if int(parent) == self.process.pid]
            send(signal.SIGSTOP)
            try:
                yield
            finally:
                send(signal.SIGCONT)

    def connect(self, database="shop"):
        import psycopg

        return psycopg.connect(host=str(self.folder), port=self.port, user="admin", dbname=database, autocommit=True)

    def __call__(self, sql, *parameters, database="shop"):
        with self.connect(database) as connection:
            cursor = connection.execute(sql, parameters or None)
            return cursor.fetchall() if cursor.description else None


class PgBouncer(Server):
    """In transaction mode, with fewer connections to the server than its clients will have to it."""

    def __init__(self, postgres):
        self.program = find("pgbouncer")
        super().__init__()
        self.url = postgres.url.replace(f":{postgres.port}/", f":{self.port}/")
        self.folder.chmod(0o755)
        (self.folder / "users").write_text('"app" "hunter2"\n')
        lines = ["[databases]", f"shop = host=127.0.0.1 port={postgres.port}", "[pgbouncer]", "pool_mode = transaction"]
        lines += ["listen_addr = 127.0.0.1", f"listen_port = {self.port}", "unix_socket_dir =", "default_pool_size = 3"]
        lines += ["server_round_robin = 1", "auth_type = scram-sha-256", f"auth_file = {self.folder}/users"]
        (self.folder / "conf").write_text("\n".join([*lines, ""]))

    def command(self):
        return [self.program, *AS_NOBODY, "conf"]

    def stop(self, how=KILL):
        super().stop(how)


class Memcached(Server):
    def __init__(self):
        self.program = find("memcached")
        super().__init__()
        self.url = f"memcached://127.0.0.1:{self.port}"

    def command(self):
        return [self.program, "--listen=127.0.0.1", f"--port={self.port}", *AS_NOBODY]

    def stop(self, how=KILL):
        super().stop(how)


class Relay:
    """Passes connections on to a port. While `swallow` is set, it drops a reply and hangs up.

    Each round trip takes `delay` seconds longer, and so does connecting.
    """

    def __init__(self, target, delay=0):
        self.target, self.delay, self.swallow = target, delay, False
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self.accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                try:
                    server = socket.create_connection(("127.0.0.1", self.target))
                except OSError:  # The test has stopped its server already.
                    client.close()
                    continue
                for ends in [(client, server, False), (server, client, True)]:
                    threading.Thread(target=self.copy, args=ends, daemon=True).start()

    def copy(self, source, sink, is_reply):
        under_way = queue.SimpleQueue()
        delivery = threading.Thread(target=self.deliver, args=[under_way, sink], daemon=True)
        delivery.start()
        connected_at = time.monotonic() + self.delay
        with source:
            with contextlib.suppress(OSError):
                while (data := source.recv(65536)) and not (is_reply and self.swallow):
                    under_way.put((max(time.monotonic(), connected_at) + self.delay / 2, data))
            under_way.put(None)
            delivery.join()

    def deliver(self, under_way, sink):
        with contextlib.suppress(OSError):
            for due, data in iter(under_way.get, None):
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


def self_signed(folder):
    """The paths of a new key and of its certificate, for 127.0.0.1."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([find("openssl"), *request.split(), *names], check=True, capture_output=True)
    return key, certificate


@contextlib.contextmanager
def tls_redis(folder, *lines, **options):
    """Its `tls_port` shows the self-signed `certificate`."""
    (key, certificate), port = self_signed(folder), free_port()
    tls = [f"tls-port {port}", f"tls-cert-file {certificate}", f"tls-key-file {key}", "tls-auth-clients no"]
    with Redis(*tls, *lines, **options) as server:
        server.tls_port, server.certificate = port, certificate
        yield server


def run_python(source, *arguments, **options):
    """Runs a program to its end, and returns what it printed."""
    command = [sys.executable, "-c", source, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    errors = result.stderr
    if os.environ.get("TIDEGATE_PURE_PYTHON"):  # Then this warning is due.
        errors = re.sub(r"shm://\S+ is kept in SQLite.*\n", "", errors)
    assert (result.returncode, errors) == (0, ""), result.stderr
    return result.stdout.strip()


class Nginx(Server):
    """`http` is the inside of the http block, with PORT for the port to listen on."""

    def __init__(self, http):
        self.program = find("nginx")
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"
        folders = "".join(f"{kind}_temp_path tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        http = http.replace("PORT", f"127.0.0.1:{self.port}")
        top = "daemon off; master_process off; pid pid; error_log stderr; events {}"
        (self.folder / "conf").write_text(f"{top} http {{ access_log off; {folders} {http} }}")

    def command(self):
        return [self.program, "-p", self.folder, "-c", "conf", "-e", "stderr"]


class Site(http.server.ThreadingHTTPServer):
    """Gives the answers in `script` in turn, and then what `answer(path, body)` returns: status, headers, body."""

    def __init__(self, answer=lambda path, body: (200, {}, b"ok")):
        super().__init__(("127.0.0.1", 0), SiteHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer, self.script, self.seen = answer, [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up."""


class SiteHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Transfer-Encoding"]:
            body = b"".join(iter(self.rfile.readline, b"0\r\n")) + self.rfile.readline()
        else:
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.seen.append((self.path, body))
        status, headers, body = self.server.script.pop(0) if self.server.script else self.server.answer(self.path, body)
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET


class Program(Server):
    """Any command that serves HTTP, with PORT for the port to listen on."""

    def __init__(self, *words, **environment):
        self.words = [find(words[0]), *map(str, words[1:])]
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"
        search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self.environment = {"HOME": str(self.folder), "PYTHONPATH": search_path} | environment
        # A worker that is starting can miss the signal to stop, and its server then waits this long to kill it.
        self.environment |= {
            "GUNICORN_CMD_ARGS": "--graceful-timeout 10",
            "GRANIAN_WORKERS_KILL_TIMEOUT": "10",
            "UWSGI_WORKER_RELOAD_MERCY": "10",
        }

    def command(self):
        return [word.replace("PORT", str(self.port)) for word in self.words]

    def wait_for_workers(self, count):
        eventually(lambda: self.log.count("Started server process") + self.log.count("Booting worker") >= count)


def calls(server, command):
    found = re.search(rf"cmdstat_{command}:calls=(\d+)", server("INFO", "commandstats").decode())
    return int(found[1]) if found else 0


def serving(path, *options):
    return Program("tidegate", "serve", path, "--port", "PORT", *options)
