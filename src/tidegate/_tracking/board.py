"""What workers post on a store's board, and how their posts add up. FORMATS.md gives the format."""

import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from .._core.errors import StoreError
from .._stores import BaseStore, board
from .summary import heaviest

BOARD = "top-2"  # Another format would get another board, so that each reader finds only what it knows.
SIDES = ("admitted", "refused", "banned")


class ListName(NamedTuple):
    limiter: str
    rule: str
    side: str
    shadow: bool


class Ranking(NamedTuple):
    """The calls on one side of a rule."""

    counts: dict[str, int]  # By key, highest first. None is too high.
    error: int = 0  # The most by which any key's count is too low, listed or not.
    calls: int = 0
    per_second: float = 0


class Overview(NamedTuple):
    """One limiter's lists, summed over the workers."""

    rules: dict[str, dict[str, Ranking]]  # By rule, and then by side.
    shadows: set[str]
    workers: int
    names: list[str]  # Of all the limiters on the board.


def add_up(rankings: Collection[Ranking], most: int | None = None) -> Ranking:
    counts: Counter[str] = Counter()
    for ranking in rankings:
        counts.update(ranking.counts)
    kept, left_out = heaviest(counts, len(counts) if most is None else most)
    return Ranking(
        kept,
        left_out + sum(each.error for each in rankings),
        sum(each.calls for each in rankings),
        sum(each.per_second for each in rankings),
    )


def encode(post: Mapping[ListName, Ranking]) -> bytes:
    return zlib.compress(json.dumps(list(post.items()), separators=(",", ":")).encode(), 1)


def _decode(data: bytes) -> dict[ListName, Ranking]:
    try:
        return {ListName(*name): Ranking(*ranking) for name, ranking in json.loads(zlib.decompress(data))}
    except (zlib.error, ValueError, TypeError):
        raise StoreError("the store's board holds a post that tidegate did not write") from None


def overview(store: BaseStore, limiter: str) -> Overview:
    """It blocks. Each ranking has every key that any worker lists."""
    posts = [_decode(data) for data in board.posts(store, BOARD)]
    lists: dict[str, dict[str, list[Ranking]]] = defaultdict(lambda: defaultdict(list))
    enforced = set()
    for post in posts:
        for name, ranking in post.items():
            if name.limiter == limiter:
                lists[name.rule][name.side].append(ranking)
                if not name.shadow:
                    enforced.add(name.rule)
    rules = {rule: {side: add_up(lists[rule][side]) for side in SIDES} for rule in sorted(lists)}
    limiters = Counter(each for post in posts for each in {name.limiter for name in post})
    return Overview(rules, rules.keys() - enforced, limiters[limiter], sorted(limiters))
