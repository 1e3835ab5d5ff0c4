"""The wrapper that remembers a shared store's answers, and answers by `on_error` when the store does not."""

from ..._core.clock import now_on, steady_now
from ..._core.messages import (
    AMEND,
    CHANGES,
    CLOSED,
    DONE,
    HIT,
    RENEW,
    RESET,
    SETTLE,
    Call,
    Command,
    Result,
    Results,
    is_admitted,
)
from ..._core.numbers import NEVER
from ..._runtime.loops import Flow
from ..._runtime.runtime import Runtime
from ..._stores import BaseStore, Outage
from ..._stores.base import Busy, ReplyLost
from . import Executor, OnBlock, OnError
from .errands import Errands, is_repeatable
from .memory import store_receipt
from .shares import RETRY_SOON

_MOST_SENT_FIRST = 16  # Of a cell's backlog, by a call that wants a decision.


class OutageHandling:
    def __init__(self, inner: Executor, store: BaseStore, on_error: OnError, name: str, is_remote: bool) -> None:
        self._inner, self._on_error, self._name = inner, on_error, name
        self._errands = store.shared_instance(Errands)
        self._fleet = self._errands.fleet(store, name)
        self._remembers = on_error == "local" and is_remote  # Other stores' fast paths pass this wrapper by.

    def execute(self, runtime: Runtime, command: Command) -> Flow[Results]:
        return self._change(runtime, command) if command.operation in CHANGES else self.decide(runtime, command)

    async def decide(self, runtime: Runtime, command: Command, on_block: OnBlock | None = None) -> Results:
        """In fair weather, this is the only coroutine between `shield` and the store."""
        errands, is_sent = self._errands, False
        try:
            if errands.memory.backlogs and not await self._pay_debts(runtime, command):
                results = self._decide_here(command)
            else:
                is_sent = True
                results = await self._inner.execute(runtime, command)
                if self._remembers:
                    errands.memory.see(command.calls, results, command.clock.micros if command.clock else steady_now())
                    if not self._fleet.is_wanted:
                        errands.want_count(self._name, self._fleet)
        except Outage as outage:
            results = self._answer(command, outage, may_have_run=is_sent and isinstance(outage, ReplyLost))
        for result in results:
            if result.blocked_for and on_block:
                return await on_block(runtime, command, results)
        return results

    async def _pay_debts(self, runtime: Runtime, command: Command) -> bool:
        """False if the store would not yet count all that this process has admitted under those cells."""
        errands = self._errands
        for call in command.calls:
            if (backlog := errands.memory.backlogs.get(call.cell)) is not None:
                await errands.send(runtime, backlog, _MOST_SENT_FIRST)
                if self._on_error == "local" and await errands.still_owes(runtime, backlog):
                    return False
        return True

    def _answer(self, command: Command, outage: Outage, may_have_run: bool) -> Results:
        is_busy, results = isinstance(outage, Busy), None
        if self._on_error == "local" and not is_busy:
            results = self._decide_here(command, may_have_run)
        elif self._on_error != "raise":
            results = [_fixed_answer(call, is_busy or self._on_error == "deny") for call in command.calls]
        if may_have_run and command.operation == HIT:
            self._errands.await_reply(command, outage, results if results and is_admitted(results) else ())
            self._errands.carry_soon()
        if results is None:
            raise outage
        return results

    def _decide_here(self, command: Command, may_have_run: bool = False) -> Results:
        with self._errands.lock:
            results = self._errands.memory.decide(command, self._fleet.size, now_on(command.clock), may_have_run)
        self._errands.carry_soon()
        return results

    async def _change(self, runtime: Runtime, command: Command) -> Results:
        if command.operation == SETTLE:
            return await self._settle(runtime, command)
        if command.operation == RENEW:
            return await self._renew(runtime, command)
        results = await self._inner.execute(runtime, command)  # The caller must know if it did not happen.
        memory, now = self._errands.memory, now_on(command.clock)
        with self._errands.lock:
            if command.operation != AMEND:
                for call in command.calls:
                    (memory.reset if command.operation == RESET else memory.set_block)(call, now)
            elif self._remembers and command.calls[0].receipt is CLOSED and results[0].stamp < NEVER:
                for call in command.calls[1:]:
                    memory.count(call, now)
        return results

    async def _settle(self, runtime: Runtime, command: Command) -> Results:
        errands, clock, memory = self._errands, command.clock, self._errands.memory
        calls, is_local = command.calls, self._on_error == "local"
        is_counted = self._remembers or (is_local and any(call.receipt.from_fallback for call in calls))
        if is_counted or not is_local:
            with errands.lock:
                for call in calls if is_counted else ():
                    memory.count(call, now_on(clock))
                calls = [for_store for call in calls if (for_store := memory.for_store(call, now_on(clock)))]
        try:
            if calls:
                await self._inner.execute(runtime, command if calls == command.calls else Command(SETTLE, calls, clock))
        except Outage as outage:
            for call in calls:
                if not is_repeatable(call, clock, outage):
                    errands.note_doubt(call)
                elif self._on_error != "raise" or call.limit.leased:  # Nobody repeats the release that ends a `hold`.
                    with errands.lock:
                        memory.keep(call, clock, now_on(clock))
            errands.carry_soon()
            if self._on_error == "raise":
                raise
        return [DONE] * len(command.calls)

    async def _renew(self, runtime: Runtime, command: Command) -> Results:
        errands, clock = self._errands, command.clock
        receipts = [store_receipt(call.receipt) for call in command.calls]
        calls = [call.replace(receipt=each) for call, each in zip(command.calls, receipts, strict=True)]
        for_store = command.replace(calls=calls)
        is_down = False
        try:
            if all(receipts):
                results = await self._inner.execute(runtime, for_store)
                with errands.lock:
                    for call, result in zip(command.calls, results, strict=True):
                        if result.generation and (self._remembers or call.receipt.from_fallback):
                            errands.memory.move_lease(call, result, now_on(clock))
                return results
        except Outage as outage:
            is_down = not isinstance(outage, Busy)
            errands.await_reply(for_store, outage)
            if self._on_error == "raise":
                errands.carry_soon()
                raise
        results = [DONE] * len(receipts)
        if self._on_error == "local":
            with errands.lock:
                results = [errands.memory.renew(call, clock, now_on(clock), is_down) for call in command.calls]
        errands.carry_soon()
        return results


def _fixed_answer(call: Call, is_refused: bool) -> Result:
    wait = NEVER if call.need > call.limit.capacity else RETRY_SOON if is_refused else 0
    return Result(
        remaining=0 if is_refused else call.limit.capacity,
        wait=wait,
        reset=wait if wait < NEVER else 0,
        degraded=True,
        from_fallback=True,
        is_unavailable=is_refused,
    )
