from collections.abc import Sequence

from ._clock import ManualClock
from ._decision import Decision
from ._engine import Call, Row
from ._limits import Limit

SHM_LAYOUT: bytes

class Table:
    def visit(
        self, operation: int, calls: Sequence[Call], clock: ManualClock | None, patience: float = 0, /
    ) -> list[Row]: ...

class Gate:
    def __init__(self, table: Table, limits: tuple[Limit, ...], clock: ManualClock | None, /) -> None: ...
    def decide(self, operation: int, key: object, cost: object, /) -> Decision | None: ...

class Front:
    _gate: Gate | None

def accelerate(limiter: type[Front], decision: type[Decision], /) -> None: ...
def memory_table(max_keys: int, random: bytes, /) -> Table: ...
def shm_table(descriptor: int, size: int, seed: bytes, anchor: int, create: bool, /) -> Table: ...
