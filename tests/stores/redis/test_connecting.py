"""Logging in, the settings of a lent client, and other packages' URLs. `scripts/redis-py` runs it on other versions."""

import asyncio
import gc
import inspect
import pickle
import socket
import socketserver
import threading

import hiredis
import pytest
import redis
import redis.asyncio

from tidegate import Limiter, StoreError, open_store

from tests.support import servers
from tests.support.limiters import each_way, on, warmed
from tests.support.servers import Redis, eventually, free_port, sentinel_for, tls_redis

pytestmark = pytest.mark.server


each_client = pytest.mark.parametrize("package", [redis, redis.asyncio], ids=["Redis", "asyncio.Redis"])


@pytest.fixture(scope="module")
def locked():
    with Redis("unixsocket redis.sock", password="hunter2") as server:
        yield server


@pytest.fixture(autouse=True)
def emptied(locked):
    locked("FLUSHALL")


def patient(store):
    return Limiter("5/hour", store=open_store(store, timeout=10), name="n")


def test_the_socket_outlives_the_redis_py_connection_that_opened_it(server):
    limiter = warmed(on(server.url))
    limiter.hit()
    gc.collect()
    server("CONFIG", "RESETSTAT")
    assert (limiter.hit().remaining, asyncio.run(limiter.hit_async()).remaining) == (3, 2)
    assert b"total_connections_received:1\r" in server("INFO", "stats")


class Provider(redis.CredentialProvider):
    error = None

    def get_credentials(self):
        if self.error:
            raise self.error("the token hunter2 has expired")
        return "default", "hunter2"


@each_way
@pytest.mark.parametrize("error", [RuntimeError, TimeoutError, redis.ResponseError])
@pytest.mark.parametrize("was_connected", [True, False])
def test_a_credential_provider_that_raises_is_an_outage(locked, hit, error, was_connected, caplog):
    provider = Provider()
    limiter = patient(redis.Redis(host="127.0.0.1", port=locked.port, credential_provider=provider))
    if was_connected:
        assert not hit(warmed(limiter)).degraded
        locked("CLIENT", "KILL", "TYPE", "normal")
    provider.error = error
    assert hit(limiter).degraded
    provider.error = None
    eventually(lambda: not limiter.peek().degraded)
    assert f"credential_provider raised {error.__name__}" in caplog.text and "hunter2" not in caplog.text


@each_way
@pytest.mark.parametrize("path", ["", "/3"])
def test_a_server_that_is_busy_at_first_contact_is_an_outage(hit, path, caplog):
    with Redis("busy-reply-threshold 1") as server, socket.create_connection(("127.0.0.1", server.port)) as other:
        other.sendall(hiredis.pack_command(("EVAL", "while true do end", 0)))

        def is_busy():
            try:
                server("PING")
            except redis.ResponseError:
                return True

        eventually(is_busy)
        limiter = patient(server.url + path)
        assert hit(limiter).degraded and "BUSY" in caplog.text
        server("SCRIPT", "KILL")
        eventually(lambda: not limiter.peek().degraded)


@pytest.mark.parametrize("code", ["BUSY", "LOADING", "MASTERDOWN", "CLUSTERDOWN", "TRYAGAIN"])
@pytest.mark.parametrize(
    "url", ["redis://:pw@{}", "redis://{}/3", "redis+sentinel://{}/main", "redis+cluster://:pw@{}"]
)
def test_a_passing_refusal_of_the_first_command_is_an_outage(url, code):
    class Refuse(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(65536)
            self.request.sendall(f"-{code} not now\r\n".encode())

    with socketserver.TCPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert patient(url.format(f"127.0.0.1:{server.server_address[1]}")).hit().degraded


def test_a_database_that_does_not_exist_is_a_mistake(server):
    with pytest.raises(StoreError, match=r"cannot use .*out of range"):
        patient(f"{server.url}/99").hit()


@each_client
def test_a_client_that_checks_no_certificate(tmp_path, package):
    with tls_redis(tmp_path) as server:
        limiter = on(package.Redis(host="127.0.0.1", port=server.tls_port, ssl=True, ssl_cert_reqs=None))
        assert limiter.hit() and pickle.loads(pickle.dumps(limiter)).hit().remaining == 3
        with pytest.raises(StoreError, match="certificate verify failed"):
            on(package.Redis(host="127.0.0.1", port=server.tls_port, ssl=True)).hit()


@each_client
def test_force_master_ip(server, package):
    if "force_master_ip" not in inspect.signature(package.Sentinel).parameters:
        pytest.skip("this redis-py has no force_master_ip")
    with sentinel_for(server, host="127.0.0.2") as sentinel:  # The server does not listen there.
        manager = package.Sentinel([("127.0.0.1", sentinel.port)], force_master_ip="127.0.0.1")
        assert on(manager.master_for("main")).hit().remaining == 4


def log_in(connection):
    connection.on_connect()
    connection.send_command("AUTH", "hunter2")
    assert connection.read_response() == "OK"


def test_a_connect_function(locked):
    options = {"redis_connect_func": log_in, "decode_responses": True}
    assert on(redis.Redis(host="127.0.0.1", port=locked.port, **options)).hit().remaining == 4
    with sentinel_for(locked) as sentinel:
        assert on(redis.Sentinel([("127.0.0.1", sentinel.port)]).master_for("main", **options)).hit().remaining == 3


def test_the_connect_function_of_a_cluster_client():
    with servers.cluster(masters=1) as (node,):
        node("ACL", "SETUSER", "default", "-evalsha", "-eval")
        node("ACL", "SETUSER", "app", "on", ">secret", "~*", "+@all")

        def become_app(connection):
            connection.send_command("AUTH", "app", "secret")
            connection.read_response()

        client = redis.RedisCluster(host="127.0.0.1", port=node.port, redis_connect_func=become_app)
        assert on(client).hit().remaining == 4
        client.disconnect_connection_pools()
        assert on(redis.asyncio.RedisCluster("127.0.0.1", node.port, username="app", password="secret")).hit()


def test_a_connect_function_that_raises_is_an_outage(locked, caplog):
    def fail(connection):
        raise RuntimeError("hunter2")

    assert patient(redis.Redis(host="127.0.0.1", port=locked.port, redis_connect_func=fail)).hit().degraded
    assert "redis_connect_func raised RuntimeError" in caplog.text and "hunter2" not in caplog.text


def test_a_connection_class(locked):
    class Tunnel(redis.Connection):
        def __init__(self, through, **options):
            super().__init__(**options | {"port": through})

    pool = redis.ConnectionPool(connection_class=Tunnel, port=free_port(), through=locked.port, password="hunter2")
    assert on(redis.Redis(connection_pool=pool)).hit().remaining == 4


def test_a_setting_that_cannot_be_used_is_named_if_the_server_is_out_of_reach(locked):
    async def log_in(connection):
        await connection.send_command("AUTH", "hunter2")

    class Tunnel(redis.asyncio.Connection):
        pass

    class Mapped(redis.Sentinel):
        def discover_master(self, name):
            return "127.0.0.1", locked.port

    class AsyncProvider(redis.CredentialProvider):
        async def get_credentials_async(self):
            return ("hunter2",)

    def with_class(**options):
        return redis.asyncio.Redis(connection_pool=redis.asyncio.ConnectionPool(connection_class=Tunnel, **options))

    clients = {
        "redis_connect_func": redis.asyncio.Redis(host="127.0.0.1", port=locked.port, redis_connect_func=log_in),
        "credential_provider": redis.asyncio.Redis(
            host="127.0.0.1", port=locked.port, credential_provider=AsyncProvider()
        ),
        "connection_class": with_class(port=free_port()),
        "discover_master": Mapped([("127.0.0.1", free_port())]).master_for("main"),
    }
    for setting, client in clients.items():
        with pytest.raises(StoreError, match=f"cannot use .*{setting}"):
            patient(client).hit()
    assert on(with_class(port=locked.port, password="hunter2")).hit()


@pytest.mark.parametrize("sentinel_password", [None, "hunter2", "other"])
def test_sentinels_that_ask_are_given_the_masters_password(locked, sentinel_password):
    with sentinel_for(locked, password=sentinel_password) as sentinel:
        url = f"redis+sentinel://:hunter2@127.0.0.1:{sentinel.port}/main"
        if sentinel_password == "other":
            with pytest.raises(StoreError, match="cannot use") as caught:
                on(url).hit()
            assert "hunter2" not in str(caught.value)
            url += "?sentinel_password=other"
        assert on(url).hit().remaining == 4
        assert on(url.replace("redis", "async+valkey")).hit().remaining == 3


def test_the_schemes_of_the_limits_package(locked):
    places = {"": f"127.0.0.1:{locked.port}", "+unix": f"{locked.folder}/redis.sock"}
    names = ["async+redis", "valkey", "async+valkey"]
    urls = [f"{name}{kind}://:hunter2@{place}" for name in names for kind, place in places.items()]
    assert [on(url, "6/hour").hit().remaining for url in urls] == [5, 4, 3, 2, 1, 0]
    for name in names:
        for rest in ("s://127.0.0.1:1", "+cluster://127.0.0.1:1,127.0.0.1:2", "+sentinel://127.0.0.1:1/main"):
            assert repr(open_store(name + rest)) == repr(open_store("redis" + rest))
    assert Limiter("1/s", store="async+memory://").hit()
