"""`acquire`. Only the front of a queue asks the store, so a call is charged at the moment that it goes.

A call that finds nobody waiting just asks. It joins a queue only if it is refused, or if another comes meanwhile.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from time import perf_counter
from typing import Any

from .._core import arguments
from .._core.clock import now_on
from .._core.decision import CHARGING, Decision, PythonDecision, results_of
from .._core.errors import RateLimited
from .._core.messages import HIT, PEEK, Call, Result, Results, is_admitted
from .._core.numbers import MAX_COUNT, NEVER, SECOND, whole
from .._runtime.loops import Flow
from .._runtime.runtime import Runtime, Waiter, deadline_after
from .backend import Backend
from .departure import Departure
from .queues import LARGEST_FRONT, Checkpoint, HeadRefusal, Place, QueueName, WaitQueue, least_wait, too_long

_CHECK_AGAIN = SECOND  # That the settlement which a call waits for can still come.


class Acquisition:
    """One call of `acquire`."""

    _waiter: Waiter  # These two are made when they are needed.
    _place: Place
    _answers: Results  # Those of its last visit.
    _has_looked = _is_pool = False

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
        self._runtime, self._loop, self._extra = runtime, runtime.loop(), extra
        self.key, self.cost = key, cost
        self._timeout = timeout
        self._deadline = NEVER if timeout is None else deadline_after(timeout, backend.clock)
        self._calls, self._flags = arguments.for_decision(backend.limits, key, cost)
        if extra:
            extra.set_costs(self._calls)
        self._name: QueueName = (backend.family.signature, extra.gate) if extra else (backend.family.signature,)
        for call in self._calls:
            self._name += ((call.limit.scope, call.key),)
        is_plain = type(priority) is int and not priority
        self._priority = 0 if is_plain else whole(priority, "the priority", least=-MAX_COUNT)
        self._queue: WaitQueue | None = None
        self._asked: Sequence[Call] = ()  # In a task's visit that is under way.
        self._latency = 0.0

    async def run(self) -> Decision:
        """Raises `RateLimited`. However it fails, what it was charged is given back."""
        backend, queues, line = self._backend, self._queues, self._backend.line
        is_line_empty = not (line and (line.is_in_use or backend.blocks.is_stale()))
        wakes, results = queues.wakes, None
        try:
            with queues.lock:
                is_first = is_line_empty and self._name not in queues.by_name
                is_alone = is_first and queues.lone.setdefault(self._name, self) is self
            if is_alone:
                results = await self._ask()
            if not results or self._queue or backend.has_leaky_bucket or not is_admitted(results):
                results = await self._wait(results, wakes)
        except RateLimited as refusal:
            backend.report(refusal.decision, self.key, self.cost, self._latency)
            raise
        finally:
            if not self._asked:  # Otherwise the next in the queue must not ask before this one's refund.
                self._leave()
        decision = PythonDecision(backend.limits, self._calls, results, self._flags | CHARGING)
        if backend.reports:
            backend.report(decision, self.key, self.cost, self._latency)
        return decision

    async def _wait(self, results: Results | None, wakes: int) -> Results:
        """It goes on from the results that it got alone, if any. `wakes` were counted before those."""
        backend, calls = self._backend, self._calls
        if not any(call.cost for call in calls) or any(call.need > call.limit.capacity for call in calls):
            if is_admitted(results := results or await self._ask()):  # These need no place in the queue.
                return results
            self._certain_wait(results)
        if not (results and is_admitted(results)):
            with self._queues.lock:
                queue = self._queue or self._join()
            if results and wakes != self._queues.wakes:
                self._waiter.wake()
            results = await self._wait_in(queue, results)
        departure = None
        try:
            if any(call.limit.leaky_burst and call.cost for call in calls):  # Before the next can book a slot.
                departure = Departure(backend, self._new_waiter(), self._calls, results)
            if self._queue and not self._place.granted:
                self._make_room(self._queue)
                self._note_spare()
            self._leave()
            if departure:
                await departure.wait(self._runtime)
        except BaseException as error:
            await self._runtime.clean_up(backend.undo(self._runtime, self._calls, results), error)
            raise
        finally:
            if departure:
                departure.leave()
        return results

    async def _wait_in(self, queue: WaitQueue, refused: Results | None) -> Results:
        """Until it is admitted, in a visit of its own or of the head's."""
        place = self._place
        try:
            if refused:
                await self._wait_for_room(queue, refused)
            while not place.granted:
                if self._is_behind(queue):
                    until = self._deadline if queue.refusal else NEVER
                    await self._waiter.wait_for_turn(until, queue.has_other_loops(self._waiter))
                elif pause := await self._pause_for_others(queue):
                    await self._wait_for_room(queue, await self._peek(), pause)
                elif is_admitted(results := await self._ask()):
                    return results
                else:
                    await self._wait_for_room(queue, results)
        except BaseException as error:
            if place.granted:
                await self._runtime.clean_up(self._backend.undo(self._runtime, self._calls, place.granted), error)
            raise
        self._latency = place.latency
        return place.granted

    def _new_waiter(self) -> Waiter:
        waiter = self._runtime.waiter(self._backend.clock, None, self._loop)
        waiter.deadline = self._deadline
        return waiter

    def _join(self) -> WaitQueue:
        """Hold the lock. A call that is asking alone is put in the queue first, from whichever thread this is."""
        backend, first = self._backend, self._queues.lone.pop(self._name, self)
        if first is not self:
            first._join()
        self._waiter = self._new_waiter()
        self._place = Place(self._waiter, [call.need for call in self._calls], self._priority)
        # A lease, a leaky slot and a pool's key each need a result of their own, and nobody else can pass a checkpoint.
        if backend.is_remote and not (backend.has_leases or backend.has_leaky_bucket or self._extra or self._is_pool):
            self._place.group = backend, self._priority
        self._queue = self._queues.join(self._name, self._place)
        return self._queue

    def _leave(self) -> None:
        with self._queues.lock:
            if self._queues.lone.get(self._name) is self:
                del self._queues.lone[self._name]
            queue, self._queue = self._queue, None
        if queue:
            self._queues.leave(self._name, self._place)
            if line := self._backend.line:
                line.note(self._name, self._place)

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

    def _certain(self, refused: Results) -> int:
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

    async def _peek(self) -> Results:
        return await self._backend.execute(self._runtime, PEEK, self._calls)

    async def _wait_for_room(self, queue: WaitQueue, answers: Results, pause: int = 0) -> None:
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
        if certain < wait and (line or self._extra):
            wait = max(certain, min(wait, line.poll_for(self._place) if line else _CHECK_AGAIN))
        await self._waiter.sleep_until(min(now + wait, self._waiter.deadline))

    def _make_room(self, queue: WaitQueue) -> None:
        """For those behind it. Only a lone head looks at the shared line, so the front runs out when that is due."""
        queue.streak += 1
        most = min(queue.streak, LARGEST_FRONT) if self._extra else LARGEST_FRONT  # Its room is not known.
        if self._is_pool and self._backend.has_leaky_bucket:  # Each must see the slot that the one before has booked.
            most = 1
        is_stale = not self._has_looked and (line := self._backend.line) and line.is_stale()
        queue.room = () if is_stale else [most, *[answer.remaining for answer in self._answers]]

    def _note_spare(self) -> None:
        """For `Backend.may_skip_queue`."""
        if self._place.group and not self._backend.reports:
            pairs = zip(self._calls, self._answers, strict=True)
            spare = [(each.remaining - call.limit.capacity // 2) // call.cost for call, each in pairs if call.cost]
            self._queues.spare_for = self._backend.limits, self.key, self.cost, self._timeout, self._priority
            self._queues.spare_calls = min(spare, default=0)

    def _certain_wait(self, refused: Results) -> int:
        """The part of the wait that no release of a lease can shorten. It raises if there is no point in waiting."""
        certain, pairs = self._certain(refused), zip(self._calls, refused, strict=True)
        is_dropped = any(call.limit.leaky_burst and each.wait and not each.blocked_for for call, each in pairs)
        left = self._deadline - now_on(self._backend.clock)
        if certain >= NEVER or is_dropped or max(certain, 1) > left or self._max_waiters == 0:
            raise RateLimited(PythonDecision(self._backend.limits, self._calls, refused, self._flags | CHARGING))
        return certain

    def _ask(self) -> Flow[Results]:
        if self._extra:
            return self._pass_and_hit(self._extra)
        if self._queue and self._queue.room and self._place.group:
            return self._hit_for_followers(self._queue)
        return self._hit(self._calls)

    async def _pass_and_hit(self, extra: Checkpoint) -> Results:
        """In the decision, a refusal by the checkpoint is a block."""
        if wait := extra.enter():
            return [Result(wait=wait, reset=wait, blocked_for=wait)] * len(self._calls)
        extra.set_costs(self._calls)
        if not is_admitted(results := await self._hit(self._calls)):
            extra.turn_back()
            for call, result in zip(self._calls, results, strict=True):
                if result.wait > result.blocked_for and extra.awaits_settlement(call):
                    await extra.check_wait(call, result)
        return results

    async def _hit_for_followers(self, queue: WaitQueue) -> Results:
        """It first tries to charge them too, as one call, so that none can overtake another."""
        with self._queues.lock:
            followers = queue.followers(self._place)
        load = sum(place.load for place in followers)
        results = await self._hit(self._calls_costing(load + self._place.load))
        if not is_admitted(results):
            return await self._hit(self._calls) if followers else results

        def before(load: int) -> list[Result]:
            return [each.before(cost) for each, cost in zip(results, self._place.fields_of(load)[1:], strict=True)]

        own, unclaimed = before(load), 0
        with self._queues.lock:
            for place in followers:
                load -= place.load
                if place in queue.places:
                    place.granted, place.latency = before(load), self._latency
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

    async def _hit(self, calls: Sequence[Call]) -> Results:
        start, backend = perf_counter(), self._backend
        if backend.has_leaky_bucket and self._deadline < NEVER:
            max_delay = max(0, self._deadline - now_on(backend.clock))
            calls = [call.replace(max_delay=max_delay) for call in calls]
        # A leaky bucket at 10,000 a second has no time for a command for each call.
        path = backend.direct_path if calls is self._calls and not (backend.is_remote or self._extra) else None
        self._asked = calls if self._loop else ()
        try:
            if path and (decision := path.decide(HIT, self.key, self.cost)) is not None:
                self._answers = results_of(decision)
            else:
                self._answers = await backend.execute(self._runtime, HIT, calls, self._undo_and_leave)
        except Exception:
            self._asked = ()
            raise
        self._asked = ()
        self._latency = perf_counter() - start
        return self._answers

    async def _undo_and_leave(self, results: Results | None) -> None:
        try:
            await self._backend.undo(self._runtime, self._asked, results)
        finally:
            self._leave()


_MOST_KEYS = 1000


class PoolAcquisition(Acquisition):
    """A pool has a queue of its own. `key` is the one that was admitted, or that will have room soonest."""

    _is_pool = True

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

    async def _ask(self) -> Results:
        refusals = []
        for key, own_calls in await self._in_order():
            self.key, self._calls = key, own_calls
            if is_admitted(results := await self._hit(own_calls)):
                return results
            refusals.append((key, own_calls, results))
        self.key, self._calls, results = min(refusals, key=lambda refusal: _time_to_go(refusal[2]))
        return results

    async def _peek(self) -> Results:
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


def _time_to_go(results: Results) -> int:
    return max((max(result.wait, result.delay) for result in results), default=0)
