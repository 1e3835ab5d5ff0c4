"""What is particular to PostgreSQL. The tests of behaviour run on it as on every store."""

import asyncio
import contextlib
import multiprocessing
import re
import signal
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import DEFAULT, Mock

import psycopg
import pytest

from tidegate import Limiter, StoreError, TokenBucket, open_store
from tidegate._stores.base import Blob
from tidegate._stores.postgres import _INSPECT, PostgresConnection, _lock_id
from tidegate.stores import Write, check

from tests.support.servers import PgBouncer, Postgres, Relay, eventually, find, free_port, self_signed

pytestmark = pytest.mark.server


forks = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
CONNECTIONS = "SELECT count(*) FROM pg_stat_activity WHERE application_name = %s"


@pytest.fixture
def table():
    return f"t{uuid.uuid4().hex}"


@pytest.fixture
def limiter_on(table):
    """Each limiter has connections of its own, which are closed at the end."""
    with contextlib.ExitStack() as stack:

        def limiter_on(url, limits="5/hour", on_error="raise", **options):
            store = open_store(url, **{"table": table, "timeout": 20} | options)
            stack.callback(store.close)
            return Limiter(limits, store=store, name="n", on_error=on_error)

        yield limiter_on


@pytest.fixture(scope="module")
def bouncer(postgres):
    with PgBouncer(postgres) as server:
        yield server


@pytest.fixture(params=["postgres", "bouncer"])
def url(request):
    return request.getfixturevalue(request.param).url


def answers(limiter):
    return eventually(lambda: not limiter.peek().degraded)


def test_it_passes_the_checks_for_any_store(url):
    assert check(url, unreachable=f"postgresql://127.0.0.1:{free_port()}") is None


@forks
def test_workers_that_start_together_make_one_table_and_admit_the_limit(url, limiter_on):
    context = multiprocessing.get_context("fork")
    start, counts = context.Barrier(8), context.Queue()

    def work(order):
        limiter = limiter_on(url, dict([("a", "200/hour"), ("b", "300/hour")][::order]))
        start.wait()
        counts.put(sum(bool(limiter.hit()) for _ in range(40)))

    workers = [context.Process(target=work, args=[order]) for order in [1, -1] * 4]
    for worker in workers:
        worker.start()
    assert sum(counts.get(timeout=60) for _ in workers) == 200
    for worker in workers:
        worker.join()
    assert limiter_on(url, {"b": "300/hour"}).peek().remaining == 100


def test_a_table_that_is_made_during_the_look_for_it_is_not_taken_for_anothers(postgres, limiter_on, table):
    with psycopg.connect(postgres.url, cursor_factory=psycopg.RawCursor) as late:
        late.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ  # It draws one statement's snapshot out.
        late.execute("SELECT")
        limiter_on(postgres.url).hit()
        _, comment, has_rights, _ = late.execute(_INSPECT, [table]).fetchone()
    assert (comment, has_rights) == (None, None)


@forks
def test_a_forked_child_leaves_its_parents_connection_alone(postgres, limiter_on, table):
    def session():
        return postgres("SELECT pid FROM pg_stat_activity WHERE application_name = %s ORDER BY backend_start", table)[0]

    limiter = limiter_on(postgres.url, application_name=table)
    limiter.hit()
    before = session()
    (child := multiprocessing.get_context("fork").Process(target=limiter.hit)).start()
    child.join()
    assert (child.exitcode, limiter.hit().remaining, session()) == (0, 2, before)


def test_the_pool_is_bounded(postgres, limiter_on, table):
    limiter = limiter_on(postgres.url, "150/hour", application_name=table, max_connections=2)

    async def in_tasks():
        return await asyncio.gather(*(limiter.hit_async() for _ in range(100)))

    with ThreadPoolExecutor(20) as threads:
        decisions = threads.map(lambda _: limiter.hit(), range(100))
        assert sum(map(bool, [*asyncio.run(in_tasks()), *decisions])) == 150
    assert postgres(CONNECTIONS, table)[0][0] <= 2


def test_a_request_that_is_rolled_back_still_counts(postgres, limiter_on):
    limiter = limiter_on(postgres.url)
    with psycopg.connect(postgres.url) as application, application.transaction(force_rollback=True):
        limiter.hit()
    assert limiter.peek().remaining == 4


def test_keys_are_only_data(postgres, limiter_on, table):
    limiter, keys = limiter_on(postgres.url), ["'", f"'); DROP TABLE {table}; --", "$1", "%s", "\0", "\\", b"\xff"]
    assert [limiter.hit(key).remaining for key in keys * 2] == [4] * 7 + [3] * 7


def test_a_role_that_may_not_make_the_table_is_given_the_sql(postgres, limiter_on, table):
    postgres(f"CREATE ROLE {table} LOGIN PASSWORD 'hunter2'")
    url = postgres.url.replace("app:", f"{table}:")
    with pytest.raises(StoreError, match="Have an administrator run") as raised:
        limiter_on(url).hit()
    postgres(str(raised.value).partition("\n")[2])
    assert limiter_on(url).hit()
    postgres(f"REVOKE DELETE ON {table} FROM {table}")
    with pytest.raises(StoreError, match="GRANT"):
        limiter_on(url).hit()


def test_row_level_security_is_an_error(postgres, limiter_on, table):
    limiter_on(postgres.url).hit()
    postgres(f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
    with pytest.raises(StoreError, match="row-level security") as raised:
        limiter_on(postgres.url, on_error="local").hit()
    postgres(f"CREATE POLICY anything ON {table} TO app USING (true)")
    assert limiter_on(postgres.url).hit().remaining == 3
    postgres(f"DROP POLICY anything ON {table}; " + str(raised.value).partition("\n")[2])
    assert limiter_on(postgres.url).hit().remaining == 2


def test_roles_with_a_schema_each_do_not_make_a_table_each(postgres, limiter_on, table):
    def url_of(role):
        postgres(f"CREATE ROLE {role} LOGIN PASSWORD 'hunter2'; CREATE SCHEMA AUTHORIZATION {role}")
        return postgres.url.replace("app:", f"{role}:")

    first, second = url_of(f"a{table}"), url_of(f"b{table}")
    assert limiter_on(first).hit()
    with pytest.raises(StoreError, match=f"table=a{table}.{table}"):
        limiter_on(second, on_error="local").hit()
    assert limiter_on(second, table=f"b{table}.{table}").hit().remaining == 4


def test_a_wrong_password_is_an_error_in_german(limiter_on):
    server = Postgres(lc_messages="de_DE.UTF-8")
    subprocess.run([find("localedef"), "-i", "de_DE", "-f", "UTF-8", server.folder / "de_DE.UTF-8"], check=True)
    server.environment = {"LOCPATH": str(server.folder)}
    with server, pytest.raises(StoreError, match="Passwort"):
        limiter_on(server.url.replace("hunter2", "hunter3"), on_error="local").hit()


def test_long_periods_are_committed_as_the_server_is_set_to(postgres, limiter_on, table):
    limiter_on(postgres.url).hit()
    postgres(f"ALTER TABLE {table} ADD mode text DEFAULT current_setting('synchronous_commit')")
    for setting in ("local", "off"):
        for period in ("hour", "minute"):
            limiter_on(f"{postgres.url}?options=-csynchronous_commit%3D{setting}", f"5/{period}").hit(setting + period)
    modes = dict(postgres(f"SELECT substring(key FROM '[a-z]+$'), mode FROM {table} WHERE key ~ '(hour|minute)$'"))
    assert modes == {"localhour": "local", "localminute": "off", "offhour": "off", "offminute": "off"}


@pytest.mark.parametrize(("comment", "message"), [("", "not marked"), ("tidegate format 2", "knows only 1")])
def test_a_table_of_another_kind_is_an_error(postgres, limiter_on, table, comment, message):
    postgres(f"CREATE TABLE {table} (id int); COMMENT ON TABLE {table} IS '{comment}'")
    with pytest.raises(StoreError, match=message):
        limiter_on(postgres.url, on_error="local").hit()


@pytest.mark.parametrize(("right", "wrong"), [("hunter2", "hunter3"), ("app:", "nobody:"), ("/shop", "/none")])
def test_wrong_credentials_are_an_error(url, limiter_on, caplog, right, wrong):
    with pytest.raises(StoreError) as raised:
        limiter_on(url.replace(right, wrong), on_error="local").hit()
    assert "hunter" not in f"{raised.value} {caplog.text}"


@pytest.mark.parametrize(
    "rest",
    [
        "app:hun@ter2@host/shop",
        "app:hun/ter2@host/shop",
        "app:hun%ter2@host/shop",
        "app:4821?x=hunter2@host/shop",
        "host:5432?user=app&password=hun@ter2",
        "app:hunter2@host:99999/shop",
        "app:hunter2@host/shop?colour=red",
        "app:hunter2@host/shop?table=a;b",
        "app:hunter2@host/shop?max_connections=0",
    ],
)
def test_a_bad_url_is_an_error_that_shows_no_password(rest):
    with pytest.raises(ValueError, match=r"URL|option") as raised:
        open_store(f"postgresql://{rest}")
    assert not re.search("hun|ter2", str(raised.value))


def test_the_deadline_covers_a_lock(postgres, url, limiter_on, table):
    answers(limiter := limiter_on(url, on_error="local", timeout=0.5))
    with postgres.connect() as other, other.transaction():
        other.execute(f"LOCK {table}")
        assert limiter.hit().degraded
    answers(limiter)
    assert limiter.peek().remaining == 4


def test_too_many_connections_are_an_outage(postgres, limiter_on, table):
    postgres(f"CREATE ROLE {table} LOGIN PASSWORD 'hunter2' IN ROLE app CONNECTION LIMIT 0")
    limiter = limiter_on(postgres.url.replace("app:", f"{table}:"), on_error="local")
    assert limiter.hit().degraded
    postgres(f"ALTER ROLE {table} CONNECTION LIMIT 1")
    answers(limiter)
    with ThreadPoolExecutor(4) as threads:
        assert not any(each.degraded for each in threads.map(limiter.hit, range(50)))


def test_a_connection_that_was_dropped_while_idle_is_replaced(postgres, limiter_on, table):
    (limiter := limiter_on(postgres.url, application_name=table)).hit()
    postgres("SELECT pg_terminate_backend(pid, 20000) FROM pg_stat_activity WHERE application_name = %s", table)
    assert limiter.hit().remaining == 3


def test_a_silent_server_is_an_outage(postgres, limiter_on):
    with Relay(postgres.port) as relay:
        url = postgres.url.replace(f":{postgres.port}/", f":{relay.port}/")
        answers(limiter := limiter_on(url, on_error="local", timeout=0.5))
        relay.delay = 4
        assert limiter.hit().degraded
        relay.delay = 0
        answers(limiter)


def test_a_long_stall_while_connecting_is_no_outage(postgres, limiter_on, monkeypatch):
    """psycopg takes it for a timeout."""
    outcomes = [psycopg.errors.ConnectionTimeout(), *[DEFAULT] * 9]
    monkeypatch.setattr(psycopg, "connect", Mock(wraps=psycopg.connect, side_effect=outcomes))
    assert limiter_on(postgres.url).hit().remaining == 4


def test_a_restart_and_a_standby_are_outages(limiter_on, caplog):
    with Postgres() as server:
        limiter = limiter_on(server.url, on_error="local")
        assert not limiter.hit().degraded
        server.stop()
        assert limiter.hit().degraded
        (server.folder / "data/standby.signal").touch()
        server.start()
        assert limiter_on(server.url, on_error="local").hit("another key").degraded
        server("SELECT pg_promote()")
        answers(limiter)
        assert limiter.peek().remaining == 3
        server.stop(signal.SIGQUIT)  # As in a crash.
        server.start()
        answers(limiter)
        assert limiter.peek().remaining == 3
    assert "read-only" in caplog.text
    assert "hunter2" not in caplog.text


def test_tls(limiter_on, tmp_path):
    server = Postgres(ssl="on", ssl_cert_file="../certificate.pem", ssl_key_file="../key.pem")
    for path in self_signed(server.folder):
        server.own(path)
    with server:
        url = f"{server.url}?sslmode=verify-full"
        assert limiter_on(url, sslrootcert=str(server.folder / "certificate.pem")).hit()
        with pytest.raises(StoreError, match="certificate"):
            limiter_on(url, on_error="local", sslrootcert=str(self_signed(tmp_path)[1])).hit()


def test_expired_rows_are_swept_and_live_ones_kept(postgres, limiter_on, table):
    limits = TokenBucket("5/hour")
    limiter_on(postgres.url, limits).hit("live")
    postgres(f"INSERT INTO {table} SELECT 'idle' || n, '', now() FROM generate_series(1, 5500) AS n")
    assert limiter_on(postgres.url, limits).peek("live").remaining == 4
    eventually(lambda: postgres(f"SELECT count(*) FROM {table} WHERE key !~ '^!blob:'") == [(1,)])


def test_the_option_ssl_is_told_its_name():
    with pytest.raises(ValueError, match="write sslmode"):
        open_store("postgresql://user:secret@127.0.0.1/db?ssl=require")


@pytest.fixture
def connection(postgres, table):
    with contextlib.closing(PostgresConnection(f"{postgres.url}?table={table}", 20)) as connection:
        yield connection


@pytest.mark.parametrize("keys", [["a"], ["a", "b"], list("abcdef")])
def test_a_write_is_made_although_its_rows_are_swept_under_the_lock(postgres, connection, table, keys):
    connection.update(keys, lambda values, now: [Write(key, b"old", 60) for key in keys])
    meanwhile = iter([f"UPDATE {table} SET value = 'rival'", f"DELETE FROM {table}"])

    def change(values, now):
        postgres(next(meanwhile))
        return [Write(key, value + b"+1", 60) for key, value in zip(keys, values, strict=True)]

    assert connection.update(keys, change)
    assert postgres(f"SELECT value FROM {table}") == [(b"rival+1",)] * len(keys)


@pytest.mark.parametrize("exists", [False, True])
def test_one_key_is_not_written_while_a_rival_has_its_lock(postgres, patient_for_replies, table, exists):
    with contextlib.closing(PostgresConnection(f"{postgres.url}?table={table}", 0.5)) as connection:
        connection.update(["a"], lambda values, now: [Write("a", b"old", 60)] * exists)
        with postgres.connect() as rival:
            rival.execute("SELECT pg_advisory_lock(%s)", [int.from_bytes(_lock_id(b"a"), signed=True)])
            assert not connection.update(["a"], lambda values, now: [Write("a", b"new", 60)])
    assert postgres(f"SELECT value FROM {table}") == [(b"old",)] * exists


def test_blobs_that_came_after_a_flood_do_not_keep_the_file_long(postgres, table):
    def pages():
        postgres(f"VACUUM {table}")
        return postgres(f"SELECT pg_relation_size('{table}') / 8192")[0][0]

    def renew():
        store.update_blob("head", lambda data, now: Blob((data or b"") + b"+", 60))

    with contextlib.closing(open_store(postgres.url, table=table, timeout=20)) as store:
        store.read_blobs(["head"])
        postgres(f"INSERT INTO {table} SELECT 'idle' || n, '', 'infinity' FROM generate_series(1, 20000) AS n")
        renew()
        postgres(f"DELETE FROM {table} WHERE key LIKE 'idle%%'")
        assert pages() > 100
        renewals = eventually(lambda: renew() or (pages() < 10 and store.read_blobs(["head"])[0]))
    assert set(renewals) == set(b"+") and len(renewals) > 1
