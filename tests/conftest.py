import gc
import logging
import os
import re
import signal
import threading
import uuid

import pytest
from hypothesis import HealthCheck, settings

import tidegate
from tidegate import Limiter, ManualClock, Policy, open_store, remove_store
from tidegate._limiter import placement
from tidegate._shedding.shedder import shedders
from tidegate._stores import opening, pool

from tests.support import servers
from tests.support.stores import IN_PROCESS, MARKS, MEMORY, SHARED, cases, url_of

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("TIDEGATE_EXAMPLES", "25")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell's background job ignores SIGINT, and so would each process that the tests stop with it.
signal.signal(signal.SIGINT, signal.default_int_handler)

THREADS_OF_STORES = {f"tidegate-{name}" for name in ("probe", "carry", "track", "sweep", "sentinel")}
NOT_QUICK = {"server", "process", "slow"}
MARKS_OF_FIXTURES = {f"{name}_url": MARKS[name] for name in ("redis", "valkey", "cluster")}
MARKS_OF_FIXTURES |= {"postgres": MARKS["postgres"], "server": [pytest.mark.server], "site": [pytest.mark.server]}


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked server, process or slow")
    parser.addoption("--thorough", action="store_true", help="--all, with every layer on every store and every case")


def is_quick_run(option):
    """With no paths and no selection, only the quick tests run."""
    return not any(
        getattr(option, name, None) for name in ("all", "thorough", "file_or_dir", "keyword", "markexpr", "lf")
    )


def pytest_ignore_collect(collection_path, config):
    """A quick run does not even import a module that is all slow, since some take seconds to import."""
    if is_quick_run(config.option) and collection_path.match("test_*.py"):
        marks = re.findall(r"^pytestmark = pytest\.mark\.(\w+)$", collection_path.read_text("utf-8"), re.MULTILINE)
        return bool(NOT_QUICK.intersection(marks)) or None


def stores_for(test, names):
    """The contract holds on every store. What is built on it runs in memory and on Redis, unless it is marked."""

    def named_by(mark):
        return {name for each in test.iter_markers(mark) for name in each.args}

    is_on_all = test.path.parent.name == "contract" or test.config.option.thorough
    wanted = set(names) if is_on_all else {*IN_PROCESS, "redis", *named_by("also_on")}
    return [name for name in names if name in wanted - named_by("not_on")]


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    given = re.findall(r"\w+", str([mark.args[0] for mark in test.iter_markers("parametrize")]))
    for fixture, names in [("store", IN_PROCESS + SHARED), ("shared_url", SHARED)]:
        if fixture in metafunc.fixturenames and fixture not in given:
            metafunc.parametrize(fixture, cases(stores_for(test, names)), indirect=True)


def pytest_itemcollected(item):
    for fixture in item.fixturenames:
        for mark in MARKS_OF_FIXTURES.get(fixture, []):
            item.add_marker(mark)


def pytest_collection_modifyitems(config, items):
    option = config.option
    unwanted = set(NOT_QUICK) if is_quick_run(option) else set()
    if not option.thorough and "::" not in str(option.file_or_dir):
        unwanted.add("thorough")
    left_out = {item for item in items if unwanted & {mark.name for mark in item.iter_markers()}}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    if item.get_closest_marker("native") and not tidegate.NATIVE:
        servers.missing("the C core")


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Or each full collection would walk every framework that the tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_kept_stores():
    """A store that outlived its test would go on probing a port that another test may get."""
    yield
    opening._kept.clear()


@pytest.fixture(autouse=True)
def no_news_of_earlier_stores():
    """Or the line that says that one is available again would turn up in this test's log."""
    earlier = {thread for thread in threading.enumerate() if thread.name in THREADS_OF_STORES}

    def is_of_this_test(record):
        return threading.current_thread() not in earlier

    logging.getLogger("tidegate").addFilter(is_of_this_test)
    yield
    logging.getLogger("tidegate").removeFilter(is_of_this_test)


@pytest.fixture(autouse=True)
def no_lasting_shedding():
    """Or the line that says it has ended would turn up in a later test's log."""
    yield
    for shedder in list(shedders):
        shedder.after_fork()


@pytest.fixture(autouse=True)
def no_lasting_reset():
    """`reset_all` would otherwise hold for the adapters of later tests too."""
    yield
    if placement.sandbox:
        placement.use_sandbox(None)


@pytest.fixture(params=cases(IN_PROCESS))
def memory(request):
    """The class of an in-process store. A limiter on the Python one uses no C."""
    return MEMORY[request.param]


@pytest.fixture
def shm_url():
    url = f"shm://test-{uuid.uuid4().hex}"
    yield url
    remove_store(url)


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/limits.db"


@pytest.fixture
def server():
    """A Redis of the test's own."""
    with servers.Redis() as server:
        yield server


@pytest.fixture
def patient_for_replies(monkeypatch):
    """For a test that needs a short timeout for something else. Unless a server is frozen, a reply may take 20 s."""
    from tidegate._stores import postgres_session

    def poller(*arguments, **options):
        def poll(milliseconds):
            for _ in range(80 if milliseconds else 1):
                if (events := look(milliseconds)) or servers.Server.frozen_count:
                    break
            return events

        look = pool.poller(*arguments, **options)
        return poll

    settings = postgres_session._settings
    monkeypatch.setattr(postgres_session, "_settings", lambda timeout, is_local: settings(20, is_local))
    monkeypatch.setattr(postgres_session, "poller", poller)
    monkeypatch.setattr("tidegate._stores.redis.wire.poller", poller)


@pytest.fixture
def patient(patient_for_replies, monkeypatch):
    """Unless a server is frozen, a connection may take 20 s too."""

    class Patience(pool.Patience):
        def is_over(self, seconds):
            return super().is_over(seconds if servers.Server.frozen_count else 20)

    monkeypatch.setattr(pool, "Patience", Patience)


@pytest.fixture(scope="session")
def redis_url():
    with servers.Redis() as server:
        yield server.url


@pytest.fixture(scope="session")
def valkey_url():
    with servers.Redis(program="valkey-server") as server:
        yield server.url


@pytest.fixture(scope="session")
def cluster_url():
    with servers.cluster() as nodes:
        yield f"redis+cluster://127.0.0.1:{nodes[0].port}?one_slot=true"


@pytest.fixture(scope="session")
def postgres():
    with servers.Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def postgres_url(postgres):
    return postgres.url


@pytest.fixture
def shared_url(request):
    return url_of(request)


@pytest.fixture
def store(request):
    store = MEMORY[request.param]() if request.param in MEMORY else open_store(url_of(request))
    yield store
    store.close()


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def make(store, clock):
    """Makes limiters on each store in turn, on the manual clock."""

    def make(limits, **options):
        return Limiter(
            limits, **{"store": store, "clock": clock, "name": uuid.uuid4().hex, "on_error": "raise"} | options
        )

    return make


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.toml"


@pytest.fixture
def load(path, clock):
    def load(*rules, top="", **options):
        path.write_text("\n[[rule]]\n".join([f'name = "test"\n{top}', *rules]).replace("; ", "\n"))
        return Policy.load(path, clock=clock, **options)

    return load
