"""The first process of `tidegate serve`: it opens the socket, and runs the worker or looks after several."""

import errno
import logging
import logging.config
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import uvicorn

from .._http.rules import RuleBook
from .._policy import document
from .._runtime import background
from .._stores.opening import store_for
from .protocol import GatewayProtocol

log = logging.getLogger("tidegate")

# What the workers are told. They may be new processes, so it goes through the environment.
POLICY_VARIABLE = "TIDEGATE_POLICY"
METRICS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # prometheus_client reads it when it is imported.

_HAS_SIGHUP = hasattr(signal, "SIGHUP")

# A gateway that reuses a connection just as it is closed gets an error. So the gateway must be the one to close it,
# which Envoy, the most patient, does after an hour.
_KEEP_ALIVE = 3700


def run(policy: Path, address: tuple[str, int] | Path, workers: int, logs: dict[str, Any]) -> None:
    read = document.read(policy)
    check_servable(read.book)
    if not store_for(read.store or "memory://").capabilities.shared and workers > 1:
        raise ValueError('several workers would each admit the whole limit; set store = "shm://NAME" in the policy')
    with ExitStack() as stack:
        if isinstance(address, Path):
            place: dict[str, Any] = {"fd": stack.enter_context(_unix_socket(address)).fileno()}
        else:
            place = {"host": address[0], "port": address[1]}
        _hold_back_hangups()
        # uvicorn sends itself the signal again once it has shut down, which would skip the clean-up.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        logging.config.dictConfig(logs)
        if not read.book.clients.is_declared:  # It is no error, since /check needs none.
            log.warning('under forward-auth, a rule by address fails; add trusted_proxies = ["private"] to the policy')
        os.environ[POLICY_VARIABLE] = str(policy.absolute())
        if workers > 1:
            on_hangup(_pass_hangup_on)
            stack.enter_context(_shared_metrics())
        uvicorn.run(
            "tidegate._server.app:create",
            factory=True,
            workers=workers,
            log_config=logs,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            http=GatewayProtocol,
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE,
            **place,
        )


@contextmanager
def _unix_socket(path: Path) -> Iterator[socket.socket]:
    """It is open to the server's user and group."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:  # Its server was killed.
            path.unlink()
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(str(path))
        except OSError as error:
            raise OSError(f"cannot listen on {path}: {error.strerror or error}") from None
        try:
            path.chmod(0o660)
            listener.listen()
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _workers() -> set[int]:
    return {child.pid for child in multiprocessing.active_children() if child.pid}


def _pass_hangup_on() -> None:
    for worker in _workers():
        with suppress(ProcessLookupError):
            os.kill(worker, signal.SIGHUP)


@contextmanager
def _shared_metrics() -> Iterator[None]:
    """A folder in which the workers keep their metrics. The gauges of one that has died are removed."""
    with tempfile.TemporaryDirectory(prefix="tidegate-") as folder:
        os.environ[METRICS_VARIABLE] = folder

        def forget_the_dead() -> float:
            from prometheus_client.multiprocess import mark_process_dead

            writers = {int(file.stem.rpartition("_")[2]) for file in Path(folder).glob("gauge_live*.db")}
            for worker in writers - _workers():
                with suppress(FileNotFoundError):  # The server is ending.
                    mark_process_dead(worker, folder)  # type: ignore[no-untyped-call]
            return 1

        background.Chore("workers", forget_the_dead).schedule(1)
        yield


def _hold_back_hangups() -> None:
    """Blocks SIGHUP, which asks for a reload, so that uvicorn does not restart its workers. Call it before any thread.

    A worker inherits the block, so one that is still starting gets the signal when it is ready, and does not die of it.
    """
    if _HAS_SIGHUP:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])


def on_hangup(action: Callable[[], object]) -> None:
    def wait() -> None:
        while signal.sigwait([signal.SIGHUP]):
            action()

    if _HAS_SIGHUP:
        background.start("hangups", wait)


def check_servable(policy: RuleBook) -> None:
    """The server sees no response and no user, and would apply a rule that needs one wrongly."""
    needs = ["[shed]"] if policy.shed else []
    for rule in policy.rules:
        if rule.key.has("user"):
            raise ValueError(
                f"the rule {rule.name!r} is keyed by the user, whom this server does not know; "
                'have the gateway name the user in a header, and use key = "header:NAME"'
            )
        if policy.has_leases(rule):
            needs.append(f"concurrent, in the rule {rule.name!r},")
        if rule.keep_if:
            needs.append(f"count_statuses, in the rule {rule.name!r},")
    if needs:
        raise ValueError(f"{needs[0]} needs to see each response, which this server does not; use it in a web adapter")
