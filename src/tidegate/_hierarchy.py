"""`Hierarchy`: one rate split among shares that borrow from each other, as in Linux's HTB."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ._core.algorithms import TokenBucket
from ._core.clock import ManualClock, steady_now
from ._core.decision import Decision, PythonDecision
from ._core.errors import RateLimited, with_advice
from ._core.kernels import bucket
from ._core.limits import Limit, LimitSet, check_name
from ._core.messages import Call, Result
from ._core.numbers import NEVER, Timeout, quote, whole
from ._core.rate import Rate, as_rate
from ._core.value import Value
from ._limiter import placement
from ._limiter.queues import Place, WaitQueues
from ._runtime.log import WarnOnce
from ._runtime.runtime import ASYNC, BLOCKING, Runtime, run_sync

_BURST_TIME = 50_000
_PRECISION = 2**20  # Borrowed time is kept in these fractions of a microsecond, as a byte may take less than one.


def default_burst(rate: Rate, length: int = _BURST_TIME) -> int:
    return max(1, rate.count * length // rate.micros)


class Share(Value):
    """A node of a `Hierarchy`. It is sure of `rate`, and borrows up to `ceil`; a lower `priority` borrows first."""

    __module__ = "tidegate"
    __slots__ = _fields = ("rate", "ceil", "parent", "burst", "priority")
    rate: Rate
    ceil: Rate
    parent: str | None
    burst: int
    priority: int

    def __init__(
        self,
        rate: Rate | str,
        ceil: Rate | str | None = None,
        parent: str | None = None,
        burst: int | None = None,
        priority: int = 0,
    ) -> None:
        rate = as_rate(rate)
        ceil = rate if ceil is None else as_rate(ceil)
        if exceeds([rate], ceil):
            raise ValueError(f"the ceiling {ceil} is below the rate {rate}")
        self._set(
            rate=rate,
            ceil=ceil,
            parent=None if parent is None else check_name(parent, "the parent"),
            burst=default_burst(ceil) if burst is None else whole(burst, "burst", least=1),
            priority=whole(priority, "priority", least=-1000, most=1000),
        )


def exceeds(rates: list[Rate], most: Rate) -> bool:
    from fractions import Fraction

    return sum(Fraction(rate.count, rate.micros) for rate in rates) > Fraction(most.count, most.micros)


class _ShareBucket:
    def __init__(self, name: str, rate: Rate, burst: int) -> None:
        self.limit = Limit(b"", name, TokenBucket(rate, burst))
        self.level = self.at = 0

    def room(self, now: int) -> int:
        room, _ = bucket.look(self.limit, self.level, self.at, max(now, self.at), 0)
        return room

    def wait(self, now: int, cost: int) -> int:
        if cost > self.limit.capacity:
            return NEVER
        t = max(now, self.at)
        wait = bucket.wait_for_level(self.limit, self.level, self.at, t, self.limit.capacity - cost)
        return wait and min(wait + t - now, NEVER)

    def charge(self, now: int, cost: int) -> None:
        t = max(now, self.at)
        self.level, _, _ = bucket.charge(self.limit, self.level, self.at, t, cost)
        self.at = t


class ShareNode:
    def __init__(self, name: str, share: Share) -> None:
        self.share = share
        self.own = _ShareBucket(name, share.rate, share.burst)
        self.ceiling = _ShareBucket(name, share.ceil, share.burst)
        self.warn_once = WarnOnce()
        self.path = [self]  # Up to the root.
        # Start-time fair queueing: what each leaf has borrowed here, in time at its own rate, and where the
        # borrowers of each priority have got to. An idle leaf saves up no claim.
        self._borrowed: dict[ShareNode, int] = {}
        self._reached: dict[int, int] = {}

    def rank(self, leaf: ShareNode) -> tuple[int, int]:
        return leaf.share.priority, max(self._borrowed.get(leaf, 0), self._reached.get(leaf.share.priority, 0))

    def lend(self, leaf: ShareNode, now: int, cost: int) -> None:
        """Ceilings are charged all the way up, and rates from the lender up. A leaf may be its own lender."""
        priority, start = self.rank(leaf)
        self._reached[priority] = start
        self._borrowed[leaf] = start + (cost * leaf.share.rate.micros * _PRECISION) // max(1, leaf.share.rate.count)
        for node in leaf.path:
            node.ceiling.charge(now, cost)
        for node in self.path:
            node.own.charge(now, cost)

    def remaining_and_reset(self, now: int) -> tuple[int, int]:
        """For a leaf: the largest cost that it could send, and the wait until its buckets are full."""
        most, room = 0, self.share.burst
        for node in self.path:
            room = min(room, node.ceiling.room(now))
            most = max(most, min(room, node.own.room(now)))
        return most, max(self.own.wait(now, self.share.burst), self.ceiling.wait(now, self.share.burst))


class NextSend(NamedTuple):
    wait: int
    leaf: ShareNode
    lender: ShareNode


def next_to_send(costs: Mapping[ShareNode, int], now: int) -> NextSend | None:
    """Which of these leaves goes first. The nearest lender is used, as in HTB."""
    best = None
    lenders = {node: None for leaf in costs for node in leaf.path}
    for lender in sorted(lenders, key=lambda node: (node not in costs, -len(node.path))):
        reserved: set[ShareNode] = set()  # What a borrower waits for is kept from those who rank after it.
        for leaf in sorted([leaf for leaf in costs if lender in leaf.path], key=lender.rank):
            path = leaf.path[: len(leaf.path) - len(lender.path) + 1]
            if reserved.isdisjoint(path):
                waits = [node.ceiling.wait(now, costs[leaf]) for node in path]
                waits[-1] = max(waits[-1], lender.own.wait(now, costs[leaf]))
                if (wait := max(waits)) < NEVER:
                    bottlenecks = [node for node, own in zip(path, waits, strict=True) if own == wait]
                    reserved.add(bottlenecks[-1])
                    if not best or wait < best.wait:
                        best = NextSend(wait, leaf, lender)
    return best


def build_leaves(shares: Mapping[str, Share]) -> dict[str, ShareNode]:
    """The tree's leaves, by name. It raises if the tree could not give each share its rate."""
    if not isinstance(shares, Mapping) or not all(isinstance(share, Share) for share in shares.values()):
        raise TypeError(f"a hierarchy is a dict of names and Shares, not {quote(shares)}")
    if not shares:
        raise ValueError("a hierarchy needs at least one share")
    nodes = {check_name(name, "a share's name"): ShareNode(name, share) for name, share in shares.items()}
    children: dict[str, list[Rate]] = {}
    for name, node in nodes.items():
        while (parent := node.path[-1].share.parent) is not None:
            if parent not in nodes:
                raise ValueError(f"the parent {parent!r} is not in the hierarchy")
            if nodes[parent] in node.path:
                raise ValueError(f"the share {parent!r} is its own ancestor")
            node.path.append(nodes[parent])
        if (parent := node.share.parent) is not None:
            children.setdefault(parent, []).append(node.share.rate)
            if exceeds([node.share.ceil], shares[parent].ceil):
                raise ValueError(f"the ceiling of {name!r} is above that of its parent {parent!r}")
    for parent, rates in children.items():
        if exceeds(rates, shares[parent].rate):
            raise ValueError(f"the rates under {parent!r} add up to more than its {shares[parent].rate}")
    return {name: node for name, node in nodes.items() if name not in children}


class Hierarchy:
    """Shares in a tree, in this process. The key of each call is the name of a leaf."""

    __module__ = "tidegate"

    def __init__(self, shares: Mapping[str, Share], clock: ManualClock | None = None) -> None:
        if clock is not None and not isinstance(clock, ManualClock):
            raise TypeError(f"clock must be a ManualClock or None, not {quote(clock)}")
        self._leaves = build_leaves(shares)
        self._shares = dict(shares)
        self._clock = clock
        self._queues = WaitQueues()  # One for each leaf that has waiters.
        self._stand_ins: WeakKeyDictionary[placement.Sandbox, Hierarchy] = WeakKeyDictionary()

    def hit(self, key: str, cost: int = 1) -> Decision:
        """Decide now. It takes what is spare without regard to those who wait."""
        return self._current()._hit(key, cost)

    def acquire(self, key: str, cost: int = 1, *, timeout: Timeout = None) -> Decision:
        """Wait in turn, or raise `RateLimited` once the call cannot be admitted in time."""
        return run_sync(self._current()._acquire(BLOCKING, key, cost, timeout))

    async def hit_async(self, key: str, cost: int = 1) -> Decision:
        return self.hit(key, cost)

    async def acquire_async(self, key: str, cost: int = 1, *, timeout: Timeout = None) -> Decision:
        return await self._current()._acquire(ASYNC, key, cost, timeout)

    def __repr__(self) -> str:
        return f"Hierarchy({self._shares!r})"

    def _current(self) -> Hierarchy:
        """In a test's sandbox, one that started afresh there."""
        if not (sandbox := placement.sandbox):
            return self
        if sandbox not in self._stand_ins:
            self._stand_ins.setdefault(sandbox, Hierarchy(self._shares, sandbox.clock or self._clock))
        return self._stand_ins[sandbox]

    def _hit(self, key: str, cost: int) -> Decision:
        leaf, cost = self._leaf(key), whole(cost, "the cost")
        if problem := _too_large(leaf, cost):
            leaf.warn_once("%s", problem)
        with self._queues.lock:
            now = self._clock.micros if self._clock else steady_now()
            return self._decide(leaf, cost, now, next_to_send({leaf: cost}, now))

    def _leaf(self, key: object) -> ShareNode:
        if not isinstance(key, str) or key not in self._leaves:
            raise ValueError(f"{quote(key)} is not a leaf; the leaves are {', '.join(map(repr, self._leaves))}")
        return self._leaves[key]

    def _decide(self, leaf: ShareNode, cost: int, now: int, send: NextSend | None, least_wait: int = 0) -> Decision:
        wait = cost and max(send.wait if send else NEVER, least_wait)
        if send and cost and not wait:
            send.lender.lend(leaf, now, cost)
        remaining, reset = leaf.remaining_and_reset(now)
        return PythonDecision(LimitSet(), [Call(leaf.ceiling.limit, "", cost)], [Result(remaining, wait, reset)])

    async def _acquire(self, runtime: Runtime, key: str, cost: int, timeout: Timeout) -> Decision:
        waiter, leaf, cost = runtime.waiter(self._clock, timeout), self._leaf(key), whole(cost, "the cost")
        queues, place = self._queues, Place(waiter, [cost])
        if not waiter.loop:  # The waiters of any leaf may have to go first.
            for queue in list(queues.by_name.values()):
                queue.check_may_block()
        try:
            queue = queues.join((leaf,), place)
            while True:
                with queues.lock:
                    now, is_head = waiter.now(), queue.has_turn(place)
                    send = self._next_send(now)
                    own_send = send if send and send.leaf is leaf and is_head else None
                    if not cost or (own_send and not own_send.wait):
                        return self._decide(leaf, cost, now, send)
                    at_best = own_send or next_to_send({leaf: cost}, now)
                    if not at_best or now + max(1, at_best.wait) > waiter.deadline:
                        refusal = self._decide(leaf, cost, now, at_best, least_wait=1)
                        raise with_advice(RateLimited(refusal), _too_large(leaf, cost))
                    if not own_send:
                        self._wake(send)
                if own_send:
                    await waiter.sleep_until(now + own_send.wait)
                else:
                    await waiter.wait_for_turn(waiter.deadline, is_head or queue.has_other_loops(waiter))
        finally:
            with queues.lock:
                queues.leave((leaf,), place)
                self._wake(self._next_send(waiter.now()))

    def _next_send(self, now: int) -> NextSend | None:
        costs = {}
        for leaf in self._leaves.values():
            if (queue := self._queues.by_name.get((leaf,))) and (head := queue.head()) and not head.waiter.is_stalled():
                (costs[leaf],) = head.costs
        return next_to_send(costs, now)

    def _wake(self, send: NextSend | None) -> None:
        """Only the waiter that goes next keeps a timer."""
        if send:
            self._queues.wake([send.leaf])


def shares_of(hierarchy: Hierarchy, leaf: object) -> list[Share]:
    """From that leaf up to the root."""
    return [node.share for node in hierarchy._leaf(leaf).path]


def _too_large(leaf: ShareNode, cost: int) -> str | None:
    """Why a call of that cost can never go, if it cannot."""
    for node in leaf.path:
        if cost > node.share.burst:
            name, burst = node.ceiling.limit.name, node.share.burst
            return f"a cost of {cost:,} can never fit in the burst of {name!r}, which is {burst:,}; raise burst="
    return None
