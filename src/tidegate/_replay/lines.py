"""A log's numbered lines, in bounded memory, without what syslog, journald, Docker and Kubernetes put around them."""

import bz2
import functools
import gzip
import io
import itertools
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

LogLine: TypeAlias = tuple[int, str]

_LONGEST_LINE = 1_000_000
_TOO_LONG = f"line {{}} is longer than the limit of {_LONGEST_LINE:,} characters"
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


class Unreadable(Exception):
    """The line shows no request, so it is skipped and counted. Any other error ends the run."""


def read_lines(path: str) -> Iterator[LogLine]:
    """The items of a JSON array count as its lines. It alone is read whole."""
    raw: Any = sys.stdin.buffer if path == "-" else open(path, "rb")  # noqa: SIM115 (it is closed below)
    data = next((opener(raw) for start, opener in _OPENERS.items() if raw.peek().startswith(start)), raw)
    try:
        with raw, io.TextIOWrapper(data, "utf-8-sig", errors="surrogateescape") as text:
            if re.match(rb"(?:\xef\xbb\xbf)?\s*\[\s*[{\]]", data.peek(100)):
                yield from enumerate(map(json.dumps, _decode(text.read())), 1)
            for line in enumerate(iter(functools.partial(text.readline, _LONGEST_LINE + 1), ""), 1):
                if len(line[1]) > _LONGEST_LINE:
                    raise ValueError(_TOO_LONG.format(line[0]))
                yield line
    except (EOFError, OSError, zlib.error, lzma.LZMAError, json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"it is cut short or damaged: {error}") from None


_ESCAPE = re.compile(r"(?P<bytes>(?:\\x[0-9A-Fa-f]{2})+)|\\u(?P<code>[0-9A-Fa-f]{4})|\\(?P<letter>[\"\\bfnrtv])")
_LETTERS = dict(zip('"\\bfnrtv', '"\\\b\f\n\r\t\v', strict=True))
_decode: Callable[[str], Any] = json.JSONDecoder(parse_float=str, parse_int=str, strict=False).decode


def unescape(text: str) -> str:
    """Undoes the backslashes of nginx and Apache, such as \\xC3\\xA9 and \\"."""
    return _ESCAPE.sub(_meaning, text) if "\\" in text else text


def _in_json(escape: re.Match[str]) -> str:
    """Without `escape=json`, nginx writes \\x22, which JSON does not have."""
    return _meaning(escape).replace("\\", "\\\\").replace('"', '\\"') if escape["bytes"] else escape[0]


def _meaning(escape: re.Match[str]) -> str:
    if escape["bytes"]:
        return bytes.fromhex(escape[0].replace("\\x", "")).decode(errors="surrogateescape")
    return chr(int(escape["code"], 16)) if escape["code"] else _LETTERS[escape["letter"]]


def json_object(text: str) -> Any:
    """A dict, or None. Numbers stay text, so that they lose no digits."""
    if not text.lstrip().startswith("{"):
        return None
    try:
        return _decode(_ESCAPE.sub(_in_json, text) if "\\x" in text else text)
    except (ValueError, RecursionError):
        return None


_ISO_TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:?\d\d)"
_SYSLOG_TIME = (
    rf"(?:\w{{3}} +\d\d? \d\d:\d\d:\d\d(?:\.\d+)?|{_ISO_TIME}"
    r"|\w{3} \d{4}-\d\d-\d\d \d\d:\d\d:\d\d \S+|\d{10}\.\d{6})"  # journalctl's short-full and short-unix.
)
_REPEATED = re.compile(r"message repeated (\d{1,4}) times: \[ ?(.*)\]\s*")  # How rsyslog shortens a flood.
_DOCKER_PART = 16 * 1024  # The bytes after which Docker breaks a line.


class Prefix(NamedTuple):
    name: str
    # The text inside, its stream, and whether that stream's next line goes on with it. None if there is no such prefix.
    unwrap: Callable[[str], tuple[str, str, bool] | None]


def _after(regex: re.Pattern[str], text: str) -> tuple[str, str, bool] | None:
    if not (found := regex.match(text)):
        return None
    return text[found.end() :], found.groupdict().get("stream", ""), found.lastgroup == "partial"


def _inside(field: str, sign: str, text: str) -> tuple[str, str, bool] | None:
    """`sign` is another field, which tells this from a program's own JSON."""
    if sign not in text or not (data := json_object(text)) or sign not in data or type(data.get(field)) is not str:
        return None
    is_partial = not data[field].endswith("\n") and len(data[field].encode(errors="replace")) == _DOCKER_PART
    return data[field], str(data.get("stream"))[:6], is_partial


ENVELOPES = [
    Prefix("Docker", functools.partial(_inside, "log", "stream")),
    Prefix("journald", functools.partial(_inside, "MESSAGE", "__REALTIME_TIMESTAMP")),
]
TEXT_PREFIXES = [
    Prefix(name, functools.partial(_after, re.compile(r"\s*+" + regex)))
    for name, regex in {
        "Kubernetes": rf"{_ISO_TIME} (?P<stream>stdout|stderr) (?:(?P<partial>P)|F) ",
        "syslog": rf"(?:<\d+>)?{_SYSLOG_TIME} (?:\S++ )??[^\s:]++: ",
        "RFC 5424 syslog": r"(?:<\d+>)1 (?:\S++ ){5}(?:-|(?>(?:\[(?:[^\]\\]|\\.)*\])+)) \ufeff?",
        "a timestamp": rf"{_ISO_TIME} ",  # From `docker logs -t` or `kubectl logs --timestamps`.
        "kubectl": r"\[pod/[^\]\s]++\] ",
        "Docker Compose": r"[\w.-]++ ++\| ",
        "a file name": r"[^\s:]{0,500}[._]log[^\s:]{0,99}:(?:\d+:(?=\d+\.))?",  # From grep.
    }.items()
]


def strip(lines: Iterable[LogLine], prefix: Prefix) -> Iterator[LogLine]:
    """A line that lacks the prefix is left as it is."""
    unfinished: dict[str, LogLine] = {}  # By stream.
    for number, text in lines:
        inner, stream, is_partial = prefix.unwrap(text) or (text, "none", False)
        first, start = unfinished.pop(stream, (number, ""))
        if len(text := start + inner) > _LONGEST_LINE:
            raise ValueError(_TOO_LONG.format(first))
        if is_partial:
            unfinished[stream] = first, text.removesuffix("\n")
        elif repeated := _REPEATED.fullmatch(text):
            yield from itertools.repeat((first, repeated[2]), int(repeated[1]))
        else:
            yield first, text
    yield from unfinished.values()
