import os
import uuid

import pytest
from hypothesis import HealthCheck, settings

import tidegate
from tidegate import Limiter, ManualClock
from tidegate._stores import memory as _memory

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("TIDEGATE_EXAMPLES", "60")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

IN_PROCESS = [pytest.param("c", marks=pytest.mark.native), "python"]


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing, and CI skips nothing")
    pytest.skip(f"{what} is missing")


def pytest_runtest_setup(item):
    if item.get_closest_marker("native") and not tidegate.NATIVE:
        missing("the C core")


@pytest.fixture(params=IN_PROCESS)
def memory(request):
    """The class of an in-process store. A limiter on the Python one uses no C."""
    return {"c": _memory._NativeStore, "python": _memory._PythonStore}[request.param]


@pytest.fixture
def store(memory):
    return memory()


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
