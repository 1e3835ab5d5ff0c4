"""`acquire`. Only the front of a queue asks the store, so a call is charged at the moment that it goes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any

from .._core import arguments
from .._core.decision import CHARGING, Decision, PythonDecision, results_of
from .._core.errors import RateLimited
from .._core.messages import HIT, PEEK, Call, Result, is_admitted
from .._core.numbers import MAX_COUNT, NEVER, whole
from .._runtime.loops import Flow
from .._runtime.runtime import Runtime
from .backend import Backend
from .departure import Departure
from .queues import LARGEST_FRONT, Checkpoint, HeadRefusal, Place, QueueName, WaitQueue, least_wait, too_long


class Acquisition:
    """One call of `acquire`."""

    _queue: WaitQueue | None = None
    _is_asking = _has_looked = False
    _remaining: Sequence[int]  # After its last visit.
    _largest_front = LARGEST_FRONT

    def __init__(
        self,
        backend: Backend,
        runtime: Runtime,
        key: Any,
        cost: Any,
        timeout: object,
        priority: object,
        extra: Checkpoint | None = None,
    ) -> None:
        self._backend, self._queues, self._max_waiters = backend, backend.queues, backend.family.max_waiters
        self._runtime, self._extra = runtime, extra
        self.key, self.cost = key, cost
        self._waiter = runtime.waiter(backend.clock, timeout)
        self._calls, self._flags = arguments.for_decision(backend.limits, key, cost)
        self._name: QueueName = (backend.family.signature, *[call.cell for call in self._calls])
        if extra:
            self._name += (extra.gate,)
        rank = 0 if type(priority) is int and not priority else whole(priority, "the priority", least=-MAX_COUNT)
        self._place = Place(self._waiter, [call.cost for call in self._calls], rank)
        # Each lease and each leaky slot needs a result of its own, and nobody else can pass its checkpoint.
        if backend.is_remote and not (backend.has_leases or backend.has_leaky_bucket or extra):
            self._place.group = backend, rank

    def run(self) -> Flow[Decision]:
        """Raises `RateLimited`. However it fails, what it was charged is given back."""
        return self._wait_and_report() if self._backend.reports else self._wait()

    async def _wait_and_report(self) -> Decision:
        try:
            decision = await self._wait()
        except RateLimited as refusal:
            self._backend.report(refusal.decision, self.key, self.cost, self._place.latency)
            raise
        self._backend.report(decision, self.key, self.cost, self._place.latency)
        return decision

    async def _wait(self) -> Decision:
        backend, calls = self._backend, self._calls
        if not any(self._place.costs) or any(call.cost > call.limit.capacity for call in calls):
            if is_admitted(results := await self._ask(calls)):  # These need no place in the queue.
                return self._decision(results)
            self._certain_wait(results)

        place, departure = self._place, None
        try:
            with self._queues.lock:
                if backend.has_leaky_bucket and (booking := self._book_at_once()):
                    place.granted, departure = booking, Departure(backend, self._waiter, calls, booking)
                else:
                    self._queue = queue = self._queues.join(self._name, place)
            while not place.granted:
                if self._is_behind(queue):
                    until = self._waiter.deadline if queue.refusal else NEVER
                    await self._waiter.wait_for_turn(until, queue.has_other_loops(self._waiter))
                elif pause := await self._pause_for_others(queue):
                    await self._wait_for_room(queue, await self._peek(), pause)
                elif not is_admitted(results := await self._ask(self._calls)):
                    await self._wait_for_room(queue, results)
                else:
                    place.granted = results
                    self._make_room(queue)
                    if any(call.limit.leaky_burst and call.cost for call in calls):  # Before the next can book a slot.
                        departure = Departure(backend, self._waiter, self._calls, results)
                    self._leave()
            if departure:
                await departure.wait(self._runtime)
            return self._decision(place.granted)
        except BaseException as error:
            if place.granted:
                await self._runtime.clean_up(backend.undo(self._runtime, self._calls, place.granted), error)
            raise
        finally:
            if not self._is_asking:  # Otherwise the next in the queue must not ask before this one's refund.
                self._leave()
            if departure:
                departure.leave()

    def _book_at_once(self) -> Sequence[Result] | None:
        """A slot of a lone leaky bucket. At 10,000 a second, there is no time for two queues and a command for each."""
        (first, *others), path = self._calls, self._backend.fast_path
        longest = first.limit.capacity * first.limit.period // max(1, first.limit.amount)
        if others or not (path and first.cost) or self._extra or self._name in self._queues.by_name:
            return None
        decision = self._waiter.now() + longest < self._waiter.deadline and path.decide(HIT, self.key, self.cost)
        return results_of(decision) if decision else None

    def _leave(self) -> None:
        self._queues.leave(self._name, self._place)
        queue, self._queue = self._queue, None
        if queue and (line := self._backend.line):
            line.note(self._name, self._place)

    def _decision(self, results: Sequence[Result]) -> Decision:
        return PythonDecision(self._backend.limits, self._calls, results, self._flags | CHARGING)

    def _is_behind(self, queue: WaitQueue) -> bool:
        """Raises if its turn cannot come in time. A queue that is only waiting for the store refuses nobody."""
        waiter, max_waiters = self._waiter, self._max_waiters
        with self._queues.lock:
            if queue.has_turn(self._place):
                return False
            if waiter.deadline == NEVER and max_waiters is None:
                return True
            if not (refusal := queue.refusal):
                queue.awaiting_estimate[waiter] = None
                return True
            position, *costs = queue.fields_through(self._place)
        now = waiter.now()
        waits = self._least_waits(refusal, costs)
        earliest = min(max(now + 1, refusal.at + max(waits)), NEVER)
        if earliest > waiter.deadline or (max_waiters is not None and position > max_waiters):
            raise too_long(self._backend.limits, self._calls, refusal, waits, now)
        self._max_waiters = None  # It has its place, and more urgent calls cannot push it out.
        return True

    def _least_waits(self, refusal: HeadRefusal, costs: Sequence[int]) -> list[int]:
        return [
            result.blocked_for if self._may_end_sooner(call) else least_wait(call.limit, result, cost)
            for call, result, cost in zip(self._calls, refusal.results, costs, strict=True)
        ]

    def _may_end_sooner(self, call: Call) -> bool:
        """Whether its wait is for a release or a settlement, whose time is not known."""
        return call.limit.leased or (self._extra is not None and self._extra.awaits_settlement(call))

    def _certain(self, refused: Sequence[Result]) -> int:
        pairs = zip(self._calls, refused, strict=True)
        return max(
            each.blocked_for if self._may_end_sooner(call) and each.wait < NEVER else each.wait for call, each in pairs
        )

    async def _pause_for_others(self, queue: WaitQueue) -> int:
        """How long to leave the room to a waiter of another process, if one is ahead."""
        if not (line := self._backend.line):
            return 0
        self._has_looked = len(queue.front) == 1
        if self._has_looked and line.is_stale(bool(self._place.since)):
            await self._runtime.shield(line.refresh(self._runtime))
        return line.pause_for(self._name, self._place)

    async def _peek(self) -> Sequence[Result]:
        return await self._backend.execute(self._runtime, PEEK, self._calls)

    async def _wait_for_room(self, queue: WaitQueue, answers: Sequence[Result], pause: int = 0) -> None:
        """A pause counts as a refusal. It returns at once if another is the head."""
        refused, line = answers, self._backend.line
        if pause:
            refused = [
                each if call.limit.leaky_burst else each.replace(remaining=0, wait=max(each.wait, pause))
                for call, each in zip(self._calls, answers, strict=True)
            ]
        certain, now = self._certain_wait(refused), self._waiter.now()
        with self._queues.lock:
            if not queue.refuse(self._place, HeadRefusal(now, refused)):
                return
        if line and not (self._extra and answers[0].blocked_for):  # A checkpoint is no business of other processes.
            line.note(self._name, self._place, self._certain(answers))
        wait = max(result.wait for result in refused)
        if line and certain < wait:
            wait = max(certain, min(wait, line.poll_for(self._place)))
        await self._waiter.sleep_until(min(now + wait, self._waiter.deadline))

    def _make_room(self, queue: WaitQueue) -> None:
        """For those behind it. Only a lone head looks at the shared line, so the front runs out when that is due."""
        queue.streak += 1
        most = min(queue.streak, self._largest_front) if self._extra else self._largest_front  # Its room is not known.
        is_stale = not self._has_looked and (line := self._backend.line) and line.is_stale()
        queue.room = () if is_stale else [most, *self._remaining]

    def _certain_wait(self, refused: Sequence[Result]) -> int:
        """The part of the wait that no release of a lease can shorten. It raises if there is no point in waiting."""
        certain, pairs = self._certain(refused), zip(self._calls, refused, strict=True)
        is_dropped = any(call.limit.leaky_burst and each.wait and not each.blocked_for for call, each in pairs)
        left = self._waiter.deadline - self._waiter.now()
        if certain >= NEVER or is_dropped or max(certain, 1) > left or self._max_waiters == 0:
            raise RateLimited(self._decision(refused))
        return certain

    def _ask(self, calls: Sequence[Call]) -> Flow[Sequence[Result]]:
        return self._visit_with(self._extra, calls) if self._extra else self._visit(calls)

    async def _visit_with(self, extra: Checkpoint, calls: Sequence[Call]) -> Sequence[Result]:
        """In the decision, a refusal by the checkpoint is a block."""
        if wait := extra.enter():
            return [Result(wait=wait, reset=wait, blocked_for=wait)] * len(calls)
        if not is_admitted(results := await extra.ask(calls, self._visit)):
            extra.turn_back()
        return results

    async def _visit(self, calls: Sequence[Call]) -> Sequence[Result]:
        """It first tries to charge its followers too, as one call, so that none can overtake another."""
        if not (self._place.group and (queue := self._queue) and queue.room):
            return await self._hit(calls)
        with self._queues.lock:
            followers = queue.followers(self._place)
        if not followers:
            return await self._hit(calls)
        load = sum(place.load for place in followers)
        if not is_admitted(results := await self._hit(self._calls_costing(load + self._place.load))):
            return await self._hit(calls)

        def before(load: int) -> list[Result]:
            return [each.before(cost) for each, cost in zip(results, self._place.fields_of(load)[1:], strict=True)]

        own, unclaimed = before(load), 0
        with self._queues.lock:
            for place in followers:
                load -= place.load
                if place in queue.places:
                    place.granted, place.latency = before(load), self._place.latency
                    queue.remove(place)
                    place.waiter.wake()
                else:
                    unclaimed += place.load
        if unclaimed:
            self._runtime.spawn(self._backend.undo(self._runtime, self._calls_costing(unclaimed), results))
        return own

    def _calls_costing(self, load: int) -> list[Call]:
        costs = self._place.fields_of(load)[1:]
        return [Call(call.limit, call.key, cost) for call, cost in zip(self._calls, costs, strict=True)]

    async def _hit(self, calls: Sequence[Call]) -> Sequence[Result]:
        if self._backend.has_leaky_bucket and self._waiter.deadline < NEVER:
            max_delay = max(0, self._waiter.deadline - self._waiter.now())
            calls = [call.replace(max_delay=max_delay) for call in calls]
        start = perf_counter()
        self._is_asking = self._waiter.loop is not None
        try:
            results = await self._backend.execute(self._runtime, HIT, calls, partial(self._undo_and_leave, calls))
        except Exception:
            self._is_asking = False
            raise
        self._is_asking = False
        self._place.latency, self._remaining = perf_counter() - start, [result.remaining for result in results]
        return results

    async def _undo_and_leave(self, calls: Sequence[Call], results: Sequence[Result] | None) -> None:
        try:
            await self._backend.undo(self._runtime, calls, results)
        finally:
            self._leave()


_MOST_KEYS = 1000


class PoolAcquisition(Acquisition):
    """A pool has a queue of its own. `key` is the one that was admitted, or that will have room soonest."""

    def __init__(self, backend: Backend, runtime: Runtime, keys: Any, cost: Any, timeout: object) -> None:
        if isinstance(keys, str | bytes | Mapping) or not isinstance(keys, Iterable):
            raise TypeError(f"acquire_any needs a list of keys, not {type(keys).__name__}")
        keys = list(islice(keys, _MOST_KEYS + 1))
        if not 0 < len(keys) <= _MOST_KEYS:
            raise ValueError(f"acquire_any needs 1 to {_MOST_KEYS:,} keys")
        super().__init__(backend, runtime, keys[0], cost, timeout, 0)
        self._choices = [(key, arguments.for_decision(backend.limits, key, cost)[0]) for key in keys]
        if len({tuple(call.limit for call in calls) for _, calls in self._choices}) > 1:
            raise ValueError("the keys of acquire_any must all skip the same limits")
        cells = {call.cell for _, calls in self._choices for call in calls}
        self._name = (("pool", self._name[0]), *sorted(cells, key=repr))
        self._place.group = None  # Each may get another key.
        if backend.has_leaky_bucket:  # Each must see the slot that the one before has booked.
            self._largest_front = 1

    async def _ask(self, calls: Sequence[Call]) -> Sequence[Result]:
        refusals = []
        for key, own_calls in await self._in_order():
            self.key, self._calls = key, own_calls
            if is_admitted(results := await super()._ask(own_calls)):
                return results
            refusals.append((key, own_calls, results))
        self.key, self._calls, results = min(refusals, key=lambda refusal: _time_to_go(refusal[2]))
        return results

    def _book_at_once(self) -> None:
        """Another key may be sooner."""

    async def _peek(self) -> Sequence[Result]:
        """No one key's wait is the pool's."""
        return [Result()] * len(self._calls)

    async def _in_order(self) -> list[tuple[Any, list[Call]]]:
        """As given, but a leaky bucket admits a call long before it may go."""
        if not self._backend.has_leaky_bucket:
            return self._choices
        times = [_time_to_go(await self._backend.execute(self._runtime, PEEK, calls)) for _, calls in self._choices]
        return [self._choices[index] for index in sorted(range(len(times)), key=times.__getitem__)]

    def _least_waits(self, refusal: HeadRefusal, costs: Sequence[int]) -> list[int]:
        """Those ahead may go to other keys, so only the head's own wait is certain."""
        pairs = zip(self._calls, refusal.results, strict=True)
        return [0 if call.limit.leased or call.limit.leaky_burst else result.wait for call, result in pairs]


def _time_to_go(results: Sequence[Result]) -> int:
    return max((max(result.wait, result.delay) for result in results), default=0)
