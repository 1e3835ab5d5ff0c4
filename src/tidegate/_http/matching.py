"""Which requests a rule applies to, and finding a request's rules without trying each."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from .addresses import Network, RangeMap, Recent
from .keys import digest, without_scheme
from .paths import PathTree, Pattern, fits, patterns_overlap
from .request import BaseRequest

HeaderValue: TypeAlias = str | bytes  # A digest is bytes, so that sending the digest itself does not match it.


class Match(NamedTuple):
    """A request must fit one value of each condition that has any."""

    paths: frozenset[Pattern] = frozenset()
    hosts: frozenset[str] = frozenset()
    headers: Mapping[str, frozenset[HeaderValue]] = {}
    addresses: frozenset[Network] = frozenset()
    methods: frozenset[str] = frozenset()

    def conditions(self) -> dict[str, frozenset[Any]]:
        """By what they test. A header's name follows "header:"."""
        headers = {f"header:{name}": self.headers[name] for name in sorted(self.headers)}
        own: dict[str, frozenset[Any]] = {"path": self.paths, "host": self.hosts, **headers}
        own |= {"address": self.addresses, "method": self.methods}
        return {subject: values for subject, values in own.items() if values}

    def overlaps(self, other: Match) -> bool:
        """Whether an ordinary request can fit both. One with an odd path or a repeated header may even so."""
        theirs = other.conditions()
        return all(
            any(_overlap(subject, one, another) for one in values for another in theirs[subject])
            for subject, values in self.conditions().items()
            if subject in theirs
        )


def _overlap(subject: str, one: Any, other: Any) -> bool:
    if subject == "path":
        return patterns_overlap(one, other)
    if subject == "address":
        return bool(one.overlaps(other))
    if subject == "host":
        return one in host_names(other) or other in host_names(one)
    return bool(one == other or any(isinstance(each, str) and "*" in each for each in (one, other)))


def host_names(host: str) -> list[str]:
    """The host, and each wildcard that covers it."""
    return [host, *(f"*{host[dot.start() :]}" for dot in re.finditer(r"\.", host))]


class Index:
    """A tree with a level for each condition. Rules that have the same condition share the branch below it."""

    def __init__(self, matches: Iterable[Match] = ()) -> None:
        self._numbers: list[int] = []  # Of the rules that have no further condition.
        self._tests: dict[str, _PathTest | _AddressTest | _ValueTest] = {}  # For each subject, all its conditions.
        self._branches: dict[tuple[str, frozenset[Any]], Index] = {}
        for number, match in enumerate(matches):
            node = self
            for subject, values in match.conditions().items():
                node = node._branch(subject, values)
            node._numbers.append(number)

    def _branch(self, subject: str, values: frozenset[Any]) -> Index:
        if (subject, values) not in self._branches:
            branch = self._branches[subject, values] = Index()
            if subject not in self._tests:
                self._tests[subject] = _TESTS[subject]() if subject in _TESTS else _ValueTest(subject)
            self._tests[subject].add(values, branch)
        return self._branches[subject, values]

    def matching(self, request: BaseRequest) -> Sequence[int]:
        """The numbers of the rules, in order."""
        found, nodes = [], [self]
        for node in nodes:
            found += node._numbers
            for test in node._tests.values():
                nodes += test.passed_by(request)
        return sorted(found) if len(found) > 1 else found


class _PathTest:
    """It remembers the latest paths, since most requests go to a few."""

    def __init__(self) -> None:
        self._tree: PathTree[Index] = PathTree()
        self._recent: Recent[tuple[str, str | None], set[Index]] = Recent(4096)

    def add(self, values: Collection[Pattern], branch: Index) -> None:
        for pattern in values:
            self._tree.add(pattern, branch)

    def passed_by(self, request: BaseRequest) -> Collection[Index]:
        path, mount = place = request.place()
        if (branches := self._recent.get(place)) is None:
            branches = {each for pair in request.path_readings() for form in pair for each in self._tree.find(form)}
            self._recent.keep(place, branches, len(path) + len(mount or ""))
        return branches


class _AddressTest:
    def __init__(self) -> None:
        self._ranges: RangeMap[Index] = RangeMap()

    def add(self, values: Collection[Network], branch: Index) -> None:
        for network in values:
            self._ranges.add(network, branch)

    def passed_by(self, request: BaseRequest) -> Collection[Index]:
        return set(self._ranges.find(request.client().ip))


class _ValueTest:
    """Of the method, the host or a header."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._by_value: dict[HeaderValue, list[Index]] = {}
        self._has_digests = False
        self._starred: set[str] = set()

    def add(self, values: Collection[HeaderValue], branch: Index) -> None:
        for value in values:
            self._by_value.setdefault(value, []).append(branch)
            self._has_digests |= isinstance(value, bytes)
            if isinstance(value, str) and "*" in value:
                self._starred.add(value)

    def passed_by(self, request: BaseRequest) -> Collection[Index]:
        if self._subject == "method":
            return self._by_value.get(request.method.upper(), ())
        values = host_names(request.host) if self._subject == "host" else self._header_values(request)
        return {branch for value in values for branch in self._by_value.get(value, ())}

    def _header_values(self, request: BaseRequest) -> Iterator[HeaderValue]:
        name = self._subject.removeprefix("header:")
        if (whole := request.header(name)) is not None:
            for value in (whole, *map(str.strip, whole.split(","))):
                yield value
                yield from (each for each in self._starred if fits(value, each))
                if self._has_digests:
                    yield digest(without_scheme(value, name)).encode()


_TESTS: dict[str, type[_PathTest | _AddressTest]] = {"path": _PathTest, "address": _AddressTest}
