"""Pacing for HTTP clients: `tidegate.clients.httpx`, `.httpx2`, `.llm`, `.boto3`, `.requests` and `.aiohttp`."""

from typing import Any, NamedTuple

from ._gate import lock
from ._pacer import NO_ROOM, Pacer

__all__ = ["KeyStatus", "status"]


class KeyStatus(NamedTuple):
    """`limits` and `remaining` are by the header that told of each. The calls counted are this process's."""

    limits: dict[str, int]
    remaining: dict[str, int]
    in_flight: int
    waiting: int
    reason: str | None


def status(client: object) -> dict[Any, KeyStatus]:
    """What a paced client, SDK, transport, adapter or middleware has learned, and why its calls wait, by key."""
    inner = getattr(client, "_client", client)
    pacer = getattr(inner, "_pacer", None) or getattr(getattr(inner, "_transport", None), "_pacer", None)
    if not isinstance(pacer, Pacer):
        raise TypeError(f"expected a client that is paced, or its transport or adapter, not {type(client).__name__}")
    found = {}
    with lock:
        for gate, key in pacer.keys.items():
            quotas, now = gate.quotas.items(), gate.now()
            limits = {name: quota.limit for name, quota in quotas}
            remaining = {name: max(0, round(quota.limit - quota.held(now))) for name, quota in quotas}
            reason = (gate.reason or NO_ROOM) if gate.waiting else None
            found[key] = KeyStatus(limits, remaining, gate.load.law.in_flight, len(gate.waiting), reason)
    return found
