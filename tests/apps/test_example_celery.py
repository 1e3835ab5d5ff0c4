"""examples/celery_tasks.py, on two real workers."""

import contextlib
import json
import time
from pathlib import Path

import celery
import pytest

import tidegate

from tests.support import ROOT
from tests.support.servers import Program, Redis, Site, eventually

pytestmark = pytest.mark.server


FOLDERS = [ROOT / "examples", Path(tidegate.__file__).parent.parent]

# The example, with a record of each execution. A task that tries to wait fails.
WATCHED = """
import json, time
from unittest import mock
from celery import signals
from celery_tasks import app
from tidegate import Limiter

waits = [(time, "sleep"), (Limiter, "acquire"), (Limiter, "hold")]
patches = [mock.patch.object(owner, name, side_effect=AssertionError("asleep")) for owner, name in waits]

@signals.task_prerun.connect
def before(task, **_):
    task.request.began = time.time()
    for patch in patches:
        patch.start()

@signals.task_postrun.connect
def after(task, args, state, retval, **_):
    mock.patch.stopall()
    record = {"text": args[0], "began": task.request.began, "state": state, "worker": task.request.hostname}
    record |= {"ended": time.time(), "countdown": getattr(retval, "when", None)}
    with open(RECORDS, "a") as file:
        file.write(json.dumps(record) + "\\n")
"""


class Worker(Program):
    def __init__(self, name, **environment):
        options = "--concurrency 1 --loglevel INFO --without-mingle --without-gossip --without-heartbeat"
        super().__init__("celery", "-A", "watched", "worker", "-n", f"{name}@test", *options.split(), **environment)

    def is_listening(self):
        assert self.process.poll() is None, self.log
        return " ready." in self.log


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs tasks to their end. It returns their executions, and the time at which each call reached the API."""
    folder, arrivals = tmp_path_factory.mktemp("celery"), []
    records = folder / "records"
    (folder / "watched.py").write_text(WATCHED.replace("RECORDS", repr(str(records))))

    def answer(path, body):
        arrivals.append((json.loads(body)["text"], time.time()))
        return 200, {}, b"ok"

    def executions():
        return [json.loads(line) for line in records.read_text().split("\n")[:-1]]

    def run(count, **kwargs):
        records.write_text("")
        arrivals.clear()
        texts = [f"message {number}" for number in range(count)]
        for text in texts:
            client.send_task("celery_tasks.send", [text], kwargs)
        eventually(lambda: time.sleep(0.1) or sum(each["state"] != "RETRY" for each in executions()) >= count, 100)
        assert {each["state"] for each in executions()} <= {"RETRY", "SUCCESS"}, [each.log for each in workers]
        assert sorted(text for text, _ in arrivals) == sorted(texts)
        return executions(), dict(arrivals)

    with contextlib.ExitStack() as stack:
        redis, site = stack.enter_context(Redis()), stack.enter_context(Site(answer))
        path = ":".join(map(str, [folder, *FOLDERS]))
        environment = {"REDIS_URL": redis.url, "API_URL": site.url, "PYTHONPATH": path, "no_proxy": "*"}
        workers = [stack.enter_context(Worker(name, **environment)) for name in ("one", "two")]
        client = stack.enter_context(celery.Celery(broker=redis.url, set_as_current=False))
        yield run
        client.pool.force_close_all()


def most_in_a_second(executions, arrivals):
    """A call was admitted between its task's start and its arrival, and counts for a second that holds both.

    A pause can only widen that span, so it cannot make the count too high.
    """
    spans = [(each["began"], arrivals[each["text"]]) for each in executions if each["state"] == "SUCCESS"]
    return max(sum(start <= began and arrived < start + 1 for began, arrived in spans) for start, _ in spans)


def refusals_after_a_start(executions, late_by):
    """How many booked tasks were refused within a second of a call that was made that long after its slot."""
    slots, late, refused = {}, [], []
    for each in sorted(executions, key=lambda each: each["began"]):
        if each["state"] == "RETRY":
            if each["text"] in slots:
                refused.append(each)
            slots[each["text"]] = each["began"] + each["countdown"]
        elif each["ended"] - slots[each["text"]] > late_by:
            late.append(each)
    return sum(
        any(call["began"] < each["ended"] and each["began"] < call["ended"] + 1 for call in late) for each in refused
    )


def test_a_hundred_tasks_keep_the_limit_in_few_executions(run):
    executions, arrivals = run(100)
    print(len(executions), "executions")
    assert most_in_a_second(executions, arrivals) <= 10
    # A task runs twice. It is refused only if another used up the 0.11 s by which the slots are slower than the limit.
    assert len(executions) - refusals_after_a_start(executions, late_by=0.1) == 200
    assert len(executions) - refusals_after_a_start(executions, late_by=1) <= 220  # Those are a stall's.
    assert {each["worker"] for each in executions} == {"one@test", "two@test"}


def test_tasks_whose_slots_all_passed_in_a_stall_keep_the_limit(run):
    executions, arrivals = run(25, booked=True)
    print(len(executions), "executions")
    assert most_in_a_second(executions, arrivals) <= 10
