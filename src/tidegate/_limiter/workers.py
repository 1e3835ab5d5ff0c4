"""What lets the workers of one web server share a limiter that was given no store.

They must agree on a table, which is named after the server's first process, and on which limiter is which.
"""

import functools
import itertools
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from .._core.errors import StoreError
from .._stores import BaseStore, store_for

NAME_A_STORE = 'give it name= and store="shm://NAME"; store="memory://" counts in each worker'

_LOCK = "+lock"  # After the table's path. All that use the table hold this file, so a free one marks litter.

# The server's first process may never run tidegate's code, and any worker may end before it does.
_JANITOR = """
import contextlib, glob, os, shutil, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    with contextlib.suppress(ProcessLookupError):
        while True:
            os.kill(int(sys.argv[1]), 0)
            time.sleep(0.05)
    for path in glob.glob(glob.escape(sys.argv[2]) + "*"):
        (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)
"""

is_serving = False  # Whether this process has had a request. From then on, workers do not make limiters in step.


class LimiterOrigin(NamedTuple):
    state_name: str  # The same in each worker.
    is_ambiguous: bool  # Whether another worker may know another limiter by that name.


def origin_of(description: str) -> LimiterOrigin:
    """Of a limiter that is being made: by which line, in whose import, and after how many others like it."""
    maker = next((frame for frame in _stack() if _module(frame).partition(".")[0] != "tidegate"), None)
    importer = next((frame for frame in _stack() if frame.f_code.co_name == "<module>"), None)
    place = repr([description, *[(each.f_code.co_filename, each.f_lineno) for each in (maker, importer) if each]])
    number = next(_counter(place))
    is_imported = importer and _module(importer) not in ("__main__", "__mp_main__")
    return LimiterOrigin(f"{_checksum(place)}-{number}", bool(number and is_serving and not is_imported))


@functools.lru_cache(4096)
def _counter(place: str) -> Iterator[int]:
    return itertools.count()


def _checksum(text: str) -> str:
    data = text.encode(errors="replace")
    return f"{zlib.crc32(data):08x}{zlib.crc32(data[::-1]):08x}"  # hashlib is slow to import.


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def server_process() -> int | None:
    """The id of the server's first process, if it has workers."""
    if "gunicorn.arbiter" in sys.modules and os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn"):
        steps = {frame.f_code.co_name for frame in _stack() if _module(frame) == "gunicorn.arbiter"}
        return os.getpid() if steps and "spawn_worker" not in steps else os.getppid()  # The former with --preload.
    if hasattr(uwsgi := sys.modules.get("uwsgi"), "masterpid"):
        return uwsgi.masterpid() or (os.getppid() if uwsgi.worker_id() > 1 else os.getpid())  # type: ignore[union-attr]
    if (processes := sys.modules.get("multiprocessing.process")) and (parent := processes.parent_process()):
        return parent.pid if _is_worker(vars(processes.current_process())) else None
    return None


def _is_worker(process: dict[str, Any]) -> bool:
    """By its target, since a test may run a whole server in a process, and uvicorn runs one so to reload it."""
    module = getattr(process.get("_target"), "__module__", None) or ""
    if module == "uvicorn._subprocess":
        return bool(process["_kwargs"]["config"].workers > 1 and not process["_kwargs"]["config"].should_reload)
    return module.startswith(("hypercorn.asyncio.run", "hypercorn.trio.run", "granian.server"))


@functools.cache
def table_of(server: int) -> BaseStore:
    """It is removed when the server ends or, if all is killed, when the next one starts."""
    if not hasattr(os, "fork"):
        raise StoreError(f"on this system, workers cannot share a limiter that has no store; {NAME_A_STORE}")
    import fcntl
    import subprocess

    from .._stores.shm import path_of
    from .._stores.shm_files import open_private

    # Containers may share /dev/shm, and have the same process ids.
    namespace = os.stat("/proc/self/ns/pid").st_ino if os.path.exists("/proc/self/ns/pid") else 0
    path = path_of(name := f"workers-{namespace}-{server}.table")
    _remove_litter(path[: path.rindex(name)] + "workers-*.table")
    while True:
        lock = open_private(path + _LOCK, os.O_CREAT | os.O_APPEND)
        fcntl.flock(lock, fcntl.LOCK_SH)
        if os.fstat(lock).st_nlink:
            break
        os.close(lock)  # Until it was held, it looked like litter, and another process has removed it.
    os.write(lock, b".")
    if os.lseek(lock, 0, os.SEEK_CUR) == 1:  # This process is the first.
        python = os.path.join(sys.base_prefix, "bin", "python3")  # Under uWSGI, sys.executable is uWSGI.
        command, null = [python, "-IS", "-c", _JANITOR, str(server), path], subprocess.DEVNULL
        with suppress(OSError):
            subprocess.run(command, stdin=null, stdout=null, stderr=null, pass_fds=[lock], start_new_session=True)
    return store_for(f"shm://{name}")


def _remove_litter(pattern: str) -> None:
    import fcntl
    import glob
    import shutil

    for lock in glob.glob(f"{pattern}*{_LOCK}"):
        with suppress(OSError), open(lock, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.fstat(file.fileno()).st_nlink:  # Another process was quicker, and may have a new table there.
                continue
            paths = glob.glob(glob.escape(lock.removesuffix(_LOCK)) + "*")
            for path in sorted(paths, key=lambda path: path == lock):  # Once the lock is gone, a worker may go ahead.
                (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)
