"""`KeySpec`: what a request is counted by. Whatever a client sends, the key is one that `Limiter` accepts."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID

from .._core.numbers import quote
from .._limiter.admission import Admission
from .._runtime.log import log
from .._runtime.runtime import Runtime
from .paths import Parameter, normal
from .request import BaseRequest, Request, plain_host

Reader: TypeAlias = Callable[[Any], Any]  # Of a request.
OneKey: TypeAlias = str | Callable[[Request], Any] | Sequence[str]
KeyOption: TypeAlias = OneKey | Mapping[str, OneKey]
StoredKey: TypeAlias = str | tuple[str, ...]

PLAIN_KINDS = ("ip", "user", "route", "path", "method", "host", "global")
NAMED_KINDS = ("header", "query", "cookie", "param")
DIGESTED_KINDS = ("header", "query", "cookie")

_LONGEST_PART = 500
_MISSES_BEFORE_WARNING = 100
_PLAIN_FORMS: dict[str, Callable[[str], str]] = {"host": plain_host, "method": str.upper, "path": normal}
_NUMBER = re.compile(r"\+?(\d(?:_?\d){0,99})(?:\.0*)?")
_UUID = re.compile(r"(?:urn:uuid:)?\{?((?:-?[0-9a-f]){32})\}?", re.IGNORECASE | re.ASCII)


class KeyPart(NamedTuple):
    kind: str
    name: str = ""

    @classmethod
    def parse(cls, text: Any) -> KeyPart:
        if text in PLAIN_KINDS:
            return cls(text)
        if isinstance(text, str):
            if header := header_name(text):
                return cls("header", header)
            if match := re.fullmatch(r"(query|cookie|param): ?([^\s=;&]{1,100})", text):
                return cls(match[1], match[2])
        kinds = [*map(repr, PLAIN_KINDS), *(f"'{kind}:NAME'" for kind in NAMED_KINDS)]
        raise ValueError(f"a key is one of {', '.join(kinds)}, not {quote(text)}")

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}" if self.name else self.kind

    @property
    def is_optional(self) -> bool:
        """Whether a request may lack it, and be keyed by its address instead."""
        return bool(self.name) or self.kind == "user"

    def stored(self, value: str) -> str:
        """The key for a value. A credential is kept only as a digest, and no optional one looks like an address."""
        if self.kind == "user":
            return f"user:{storable(value)}"
        if self.kind == "param":
            return f"param:{storable(_plain_param(value))}"
        if self.kind in DIGESTED_KINDS:
            return digest(without_scheme(value, self.name) if self.kind == "header" else value)[:32]
        return str(storable(_PLAIN_FORMS.get(self.kind, str)(value)))


ADDRESS, USER = KeyPart("ip"), KeyPart("user")


class KeySpec:
    """Named parts, a function, or one of those for each limit. A "param" is found in `paths`, if there are any."""

    read: Reader

    def __init__(self, option: KeyOption, paths: Sequence[str] | None = None) -> None:
        self.parts: tuple[KeyPart, ...] = ()
        self.functions: list[Reader] = []
        self.by_limit: dict[str, KeySpec] | None = None
        if isinstance(option, Mapping):
            self.by_limit = by_limit = {name: KeySpec(each, paths) for name, each in option.items()}
            self.functions = [function for each in by_limit.values() for function in each.functions]
            self.read = lambda request: {name: each.read(request) for name, each in by_limit.items()}
        elif callable(option):
            self.functions = [option]
            self.read = lambda request: _with_address_fallback(request.answers[id(option)], request)
        else:
            self.parts = tuple(map(KeyPart.parse, option if isinstance(option, list | tuple) and option else [option]))
            first, *others = readers = [_reader(part, paths) for part in self.parts]
            self.read = (lambda request: tuple([read(request) for read in readers])) if others else first

    def has(self, kind: str) -> bool:
        specs = self.by_limit.values() if self.by_limit else [self]
        return any(part.kind == kind for spec in specs for part in spec.parts)


def _reader(part: KeyPart, paths: Sequence[str] | None) -> Reader:
    if part.kind == "user":
        return _UserReader(part, attrgetter("user"))
    if not part.name:
        return _READERS[part.kind]
    if part.kind == "param" and paths is not None:
        in_paths = Parameter(part.name, paths)
        return _OptionalReader(part, lambda request: in_paths.find(request.path_readings()))
    return _OptionalReader(part, lambda request: _FINDERS[part.kind](request, part.name))


def _with_address_fallback(key: Any, request: BaseRequest) -> Any:
    """Where a part is missing, the address stands in, in a form that no value of a client's has."""
    if isinstance(key, Mapping):
        return {name: _with_address_fallback(each, request) for name, each in key.items()}
    if isinstance(key, tuple) and None in key:
        key = "ip", request.address, *(part for part in key if part is not None), len(key)
    return storable(("ip", request.address) if key is None else key)


def header_name(text: str) -> str | None:
    """The NAME of "header:NAME"."""
    match = re.fullmatch(r"header: ?([A-Za-z0-9_-]{1,100})", text)
    return match[1].lower() if match else None


def digest(text: str | bytes) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass") if isinstance(text, str) else text).hexdigest()


def credential(request: BaseRequest, name: str) -> str:
    """The header's one value, or "". Of several, there is no telling which the application will believe."""
    value = request.header(name) or ""
    return "" if "," in value else without_scheme(value, name)


def without_scheme(value: str, header: str | None) -> str:
    """A client can spell the scheme of an Authorization in many ways, so only its last word counts."""
    return value.strip().rpartition(" ")[2] if header == "authorization" else value.strip()


def storable(key: Any) -> Any:
    """The key, with a digest in place of each part that is too long or is not printable."""
    if isinstance(key, str):
        return key if len(key) <= _LONGEST_PART and key.isprintable() else digest(key)
    if isinstance(key, tuple):
        return tuple(map(storable, key))
    return digest(key) if isinstance(key, bytes) and len(key) > _LONGEST_PART else key


def _plain_param(value: str) -> str:
    """A handler that converts its parameter takes 7, 007 and +7 for one number, and a UUID in either case."""
    text = value.strip()
    if found := _UUID.fullmatch(text):
        return str(UUID(found[1]))
    return str(int(found[1])) if (found := _NUMBER.fullmatch(re.sub(r"^(\+?)0+(?=\d)", r"\1", text))) else text


def _only(values: list[str]) -> str | None:
    """Of several, there is no telling which the application will believe."""
    return values[0] if len(values) == 1 else None


_READERS: dict[str, Reader] = {
    "ip": attrgetter("address"),
    "global": lambda request: "",
    "path": lambda request: storable(request.path_key()),
    "method": lambda request: storable(request.method.upper()),
    "host": lambda request: storable(request.host),
    "route": lambda request: storable(request.route),
}
_FINDERS: dict[str, Callable[..., str | None]] = {
    "header": credential,
    "query": lambda request, name: _only(request.query_values(name)),
    "cookie": lambda request, name: _only(request.cookie_values(name)),
    "param": lambda request, name: None if (value := request.param(name)) is None else str(value),
}


class _OptionalReader:
    """A request that lacks the value is keyed by its address. If all do, that is likely a mistake, and is reported."""

    def __init__(self, part: KeyPart, find: Reader) -> None:
        self._part, self._find = part, find
        self._was_found, self._misses = False, 0

    def __call__(self, request: BaseRequest) -> str:
        if value := self._find(request):
            self._was_found = True
        elif request.exchange and not self._was_found:
            self._note_miss(request, request.exchange)
        return self._part.stored(value) if value else request.address

    def _note_miss(self, request: BaseRequest, exchange: Admission) -> None:
        self._misses += 1
        if self._misses == _MISSES_BEFORE_WARNING:
            log().warning("no request has had key=%r yet, so all are keyed by address; check it", str(self._part))


class _UserReader(_OptionalReader):
    """Until it has met a user, it looks for one again at each response, in case it runs before the authentication."""

    _CURE = "limit inside the authentication, with a dependency, a throttle or enforce(), or give a key function"
    _comes_late = False

    def _note_miss(self, request: BaseRequest, exchange: Admission) -> None:
        if self._comes_late:
            raise RuntimeError(f'key="user" is read before the user is authenticated; {self._CURE}')
        super()._note_miss(request, exchange)
        exchange.on_outcome(functools.partial(self._look_again, request))

    async def _look_again(self, request: BaseRequest, runtime: Runtime, status: int | None) -> None:
        try:
            has_user = request.has_user_now()
        except TypeError:  # A user that cannot be named is still a user, and the response must not fail for it.
            has_user = True
        if has_user:
            self._comes_late = True
            log().error("the user is authenticated only after this adapter has run, so it will fail; %s", self._CURE)
