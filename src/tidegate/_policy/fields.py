"""Reads a TOML table so that every error names its place, and the kinds of value that a policy's fields hold."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from http import HTTPMethod
from typing import Any, TypeVar, cast

from .._core.numbers import quote, whole
from .._http.addresses import Ranges
from .._http.keys import NAMED_KINDS, KeyPart, header_name
from .._http.matching import HeaderValue
from .._http.paths import PathTree, Pattern, literal_depth, pattern
from .._http.rules import RouteCost

T = TypeVar("T")

_KINDS = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "a table"}
_METHODS = (*HTTPMethod.__members__, "PROPPATCH", "ORDERPATCH")  # No other in use looks like one of these.
_KEYS = ("ip", "global", "host", "method", "path", "user", *(f"{kind}:NAME" for kind in NAMED_KINDS))

# What is well formed, and would never meet the requests that were meant: a regex for each, with the cure.
_PATH_SLIPS = {
    r"[\s,|]/": 'write several paths as a list, such as ["/a", "/b"]',
    r"/\s|\s$": "take out the space",
    r"#": "a client does not send # or what follows it",
    r"/\.+(/|$)": "write it with no dot segment, and * for any text",
    r"/\.[*+](/|$)|/\*\w+$|[\\\[^]|\$$|\(\.|\(.*\|": "write {name} for a segment and * for any text, with no regex. "
    "Escape a character that is meant as it stands, as %2E for a dot",
}
_METHOD_SLIPS = {
    r"^(ALL|ANY)$": "leave the field out to match every method",
    r"^(CREATE|WRITE)$": "name HTTP's methods, such as POST and PUT",
    r"^(WS|WEBSOCKET)$": "a WebSocket starts with GET",
}
_HEADER_SLIPS = {r"^HTTP_[A-Z_]+$": "write a header's name as it is sent, such as X-API-Key"}
_VALUE_SLIPS = {r"^\s|\s$": "take out the space", r"^(\^|\.\*)": "write * for any text, with no regex"}


@contextmanager
def at(place: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{place}: {error}") from None


def known(word: str, choices: Collection[str], what: str) -> str:
    if word not in choices:
        near = difflib.get_close_matches(word[:100].lower(), choices, 1)
        advice = f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(choices)}"
        raise ValueError(f"unknown {what} {quote(word)}; {advice}")
    return word


def of_kind(value: Any, kind: type[T]) -> T:
    """The value is not shown, as it may be a secret."""
    if type(value) is not kind:
        raise ValueError(f"expected {_KINDS[kind]}, not {_KINDS.get(type(value), 'a ' + type(value).__name__)}")
    return value


def one_or_more(value: Any, kind: type[T]) -> list[T]:
    """One value, or a list of them."""
    return [of_kind(each, kind) for each in (value if isinstance(value, list) else [value])]


class Table:
    def __init__(self, data: object, fields: Collection[str]) -> None:
        self._data: dict[str, Any] = of_kind(data, dict)
        for name in self._data:
            known(name, fields, "field")

    def get(self, name: str, read: Callable[[Any], T], default: Any = ...) -> T:
        """The default is read like a value, unless it is None."""
        if name not in self._data and default is ...:
            raise ValueError(f"the field {name!r} is missing")
        value = self._data.get(name, default)
        with at(name):
            return cast(T, None) if value is None and name not in self._data else read(value)

    def each(self, name: str, read: Callable[[str], T]) -> list[T]:
        """Of an optional text, or a list of them."""
        if self._data.get(name) == []:
            raise ValueError(f"{name}: an empty list would match nothing; leave the field out to match everything")
        return self.get(name, lambda value: list(map(read, one_or_more(value, str))), [])

    def of(self, name: str, kind: type[T], default: Any = ...) -> T:
        return self.get(name, lambda value: of_kind(value, kind), default)

    def choice(self, name: str, choices: Collection[str], what: str, default: Any = ...) -> str:
        return self.get(name, lambda value: known(of_kind(value, str), choices, what), default)


def _refuse_slips(text: str, slips: dict[str, str], what: str) -> None:
    for slip, cure in slips.items():
        if re.search(slip, text[:1000]):
            raise ValueError(f"{what} would not match what was meant; {cure}")


def rule_name(value: Any) -> str:
    if not re.fullmatch(r"\w[\w .-]{0,99}", of_kind(value, str)):
        raise ValueError(f"{quote(value)} must be 1 to 100 letters, digits, spaces, '_', '.' or '-'")
    return str(value)


def path(text: str) -> Pattern:
    segments = pattern(text)
    _refuse_slips(text, _PATH_SLIPS, quote(text))
    return segments


def methods(text: str) -> frozenset[str]:
    """An application may have methods of its own, but one that is much like a usual one is a slip."""
    names = frozenset(text.upper().replace(",", " ").split() or [text])
    for name in names.difference(_METHODS):
        if not re.fullmatch("[A-Z-]{1,100}", name):
            raise ValueError(f"{quote(name)} is not a method")
        _refuse_slips(name, _METHOD_SLIPS, f"{quote(name)} is not a method, and")
        if near := difflib.get_close_matches(name, _METHODS, 1, cutoff=0.65):
            raise ValueError(f"{quote(name)} is not a method; did you mean {near[0]!r}?")
    return names | {"HEAD"} if "GET" in names else names  # Frameworks run the same handler.


def host(text: str) -> str:
    name = text.lower().rstrip(".")
    if not re.fullmatch(r"(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*|\[[0-9a-f:]+\]", name):
        raise ValueError(f"{quote(text)} must be a name such as api.example.com or *.example.com, with no port")
    return name


def ranges(texts: list[str]) -> Ranges:
    read = Ranges(texts)
    if any(getattr(each.network_address, "ipv4_mapped", None) for each in read.networks):
        raise ValueError("a client at ::ffff:192.0.2.1 is known as 192.0.2.1, so write its range in IPv4")
    return read


def header(text: Any) -> str:
    if not (name := header_name(f"header:{of_kind(text, str)}")):
        raise ValueError(f"{quote(text)} is not the name of a header")
    _refuse_slips(text, _HEADER_SLIPS, quote(text))
    return name


def headers(value: Any) -> dict[str, frozenset[HeaderValue]]:
    table, wanted = Table(value, value), {}
    for name in value:
        if header(name) in wanted:
            raise ValueError(f"{name} is there twice; give it once, with a list of values")
        wanted[header(name)] = frozenset(table.each(name, _header_value))
    return wanted


def _header_value(text: str) -> HeaderValue:
    _refuse_slips(text, _VALUE_SLIPS, "a value")
    return hashed.encode() if (hashed := written_digest(text)) else text


def written_digest(text: str) -> str | None:
    """The hex digits of a secret that is written as sha256:DIGEST."""
    _refuse_variable(text)
    if re.fullmatch("sha256:[0-9a-f]{64}", text.lower()):
        return text[7:].lower()
    if text.startswith("sha256:"):  # In capitals, it also begins an SSH key's fingerprint.
        raise ValueError("sha256: must be followed by 64 hex digits")
    return None


def _refuse_variable(text: str) -> str:
    if re.search(r"\$\{\w+\}", text):
        raise ValueError("only `store` takes ${NAME} from the environment; write a secret as sha256: and its digest")
    return text


def key_part(text: str) -> str:
    kind, colon, name = text.partition(":")
    if not colon or (kind := kind.lower()) not in NAMED_KINDS:
        return known(text.lower(), _KEYS, "key")
    return f"header:{header(name.strip())}" if kind == "header" else str(KeyPart.parse(f"{kind}:{name}"))


def key_values(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [str(each) if type(each) is int else _refuse_variable(of_kind(each, str)) for each in values]


def instant(value: Any) -> datetime:
    if isinstance(value, str):
        with suppress(ValueError):
            value = datetime.fromisoformat(value)
    if not isinstance(value, datetime) or value.tzinfo is None:
        raise ValueError("write a date and a time with its zone, such as 2030-01-31T18:00:00Z")
    return value


def statuses(value: Any) -> set[int]:
    if value == []:
        raise ValueError("with an empty list nothing would stay charged; leave the field out to count every status")
    return {whole(status, "a status", least=100, most=599) for status in one_or_more(value, int)}


def costs(value: Any, rule_methods: frozenset[str]) -> PathTree[RouteCost]:
    tree: PathTree[RouteCost] = PathTree()
    for route, cost in of_kind(value, dict).items():
        with at(quote(route)):
            start, slash, rest = route.partition("/")
            if not slash and not start.isupper():
                raise ValueError("write methods in capitals, a path that starts with /, or both")
            segments = path(slash + rest or "*")
            own_methods = methods(start) if start.strip() else frozenset()
            if own_methods and rule_methods and own_methods.isdisjoint(rule_methods):
                raise ValueError("it would never be charged; add its method to the rule's `methods`")
            tree.add(segments, RouteCost(own_methods, whole(cost, "the cost"), literal_depth(segments)))
    return tree
