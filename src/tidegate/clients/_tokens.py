"""Counting the tokens of a call to a model: the most that its request may use, and what its response says it used."""

import binascii
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from .._core.numbers import MAX_COUNT
from . import _providers as providers

_ATTACHMENT = 1500  # For an image, a sound or a file, whose size says little.
_BASE64 = re.compile(r"[\w+/-]{1000}", re.ASCII)
_SIZED = (str, list, dict)
_BYTES_A_TOKEN = 4

_MEANINGS = {name: meaning for meaning, names in providers.COUNTS.items() for name in names.split()}
_WRAPPED = re.compile(rb'"bytes":\s?"((?:[A-Za-z0-9+/]{4})*+(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?)"')  # By Bedrock.
_STREAM = re.compile("event-?stream|ndjson")
_DECODER = json.JSONDecoder()


class Estimate(NamedTuple):
    model: str
    input_tokens: int = 0
    most_output: int | None = 0  # None if the request sets no bound.
    tier: str = ""
    is_cached: bool = False  # Whether it asks for its prompt to be cached.
    is_countable: bool = True
    choices: int = 1  # How many replies it asks for.
    longest_output: int = 0  # Of each choice, were there no cap.
    is_background: bool = False  # Whether the work goes on after its response has ended.
    is_stream: bool = False


def estimate(body: bytes, path: str) -> Estimate | None:
    """None if it is no call to a model."""
    kind = providers.kind_of_path(path)
    found = providers.MODEL_IN_PATH.search(path)
    model = unquote(found[1] or found[2])[-200:] if found else ""
    try:
        call = None if kind in ("free", "billed later") else json.loads(body)
        if not isinstance(call, dict):
            raise ValueError
        sent = sum([_size(each, name) for name, each in call.items() if name != "model" and isinstance(each, _SIZED)])
    except (ValueError, RecursionError):
        return None if kind in ("free", None) else Estimate(model, is_countable=False)
    model = model or (call["model"][:200] if isinstance(call.get("model"), str) else "")
    if not (model or kind or call.keys() & providers.PROMPTS):
        return None
    for name in call.keys() & providers.SETTINGS:
        call = call | call[name] if isinstance(call[name], dict) else call
    cap, choices, tier = 0, 1, ""
    for name, value in call.items():
        if name in providers.MOST_OUTPUT:
            cap = max(cap, _count_of(value) or 0)
        elif name in providers.CHOICES:
            choices = max(choices, _count_of(value) or 1)
        elif name in providers.TIER_FIELDS and value in providers.OWN_TIERS:
            tier += value
    if isinstance(prompts := call.get("prompt"), list):  # Each is completed, unless they are the tokens of one.
        choices *= max(1, sum(isinstance(each, _SIZED) for each in prompts))
    most = min(min(cap, providers.ANY_OUTPUT) * choices, MAX_COUNT // 2) or None
    return Estimate(
        model,
        sent,
        most_output=0 if kind == "input only" else most,
        tier=tier,
        is_cached=bool(providers.CACHE_MARKS.search(body)),
        choices=choices,
        longest_output=providers.MEDIA_OUTPUT if kind == "media" else providers.longest_output(model),
        is_background=call.get("background") is True,
        is_stream=call.get("stream") is True,
    )


def _size(value: Any, name: str, is_text: bool | None = None) -> int:
    """`name` is that of its field. `is_text` tells of the document that it is part of, if there is one."""
    if isinstance(value, str):
        if value.startswith("data:") and ";base64," in value[:100]:
            is_attachment = not providers.TEXT_DOCUMENT.match(value, 5)
        elif name in ("data", "bytes") and is_text is not None:
            is_attachment = not is_text
        else:
            is_attachment = name in providers.LINKS or (name not in providers.TEXTS and bool(_BASE64.match(value)))
        return _ATTACHMENT if is_attachment else -(-len(value.encode(errors="replace")) // _BYTES_A_TOKEN)
    if isinstance(value, dict):
        for field in value.keys() & providers.MEDIA_TYPES:
            is_text = bool(providers.TEXT_DOCUMENT.match(str(value[field])))
        return len(value) + sum([_size(each, field, is_text) for field, each in value.items()])
    return sum([_size(each, name, is_text) for each in value]) if isinstance(value, list) else 1


class Usage(NamedTuple):
    """The tokens of one call, for `price`. `input_tokens` leaves out `cached_tokens`, which were read from a cache.

    It includes `cache_write_tokens`, for which some providers charge more. `output_tokens` includes thinking.
    """

    input_tokens: int
    cached_tokens: int
    output_tokens: int
    cache_write_tokens: int = 0


class UsageReader:
    """Is fed a body's pieces. In the model's own text quotes are escaped, so that cannot be taken for a usage."""

    is_stated = False  # Whether the counts came after the last of the text.
    names_a_thinker = False
    silence: float | None = None  # The seconds before the first text.
    _written = _pieces = 0

    def __init__(self, headers: Mapping[str, str]) -> None:
        kind = headers.get("content-type", "json")
        self._is_stream = bool(_STREAM.search(kind))
        self._wants_body = self._is_stream or "json" in kind
        self._unread = bytearray()
        self._counts = _counts(headers) if providers.COUNT_HEADER in headers else {}

    def feed(self, piece: bytes, seconds: float) -> None:
        """`seconds` are since the call was sent."""
        self._unread += piece if self._wants_body else b""
        if self._is_stream and b"\n" in piece:
            *lines, self._unread = self._unread.split(b"\n")
            for line in filter(None, lines):
                self._read(line)
            if self._pieces and self.silence is None:
                self.silence = seconds

    def _read(self, data: bytes | bytearray) -> None:
        """A line of a stream, or a whole body."""
        if self._is_stream:
            data = _WRAPPED.sub(lambda found: binascii.a2b_base64(found[1]), data)
            self.names_a_thinker |= not self._pieces and bool(providers.THINKING.search(data))
        text = data.decode("latin-1")
        end = counted_to = 0
        while found := providers.USAGE.search(text, end):
            try:
                usage, end = _DECODER.raw_decode(text, end := found.end())
            except (ValueError, RecursionError):
                continue
            if counts := _counts(usage):
                self._counts = self._counts | counts if self._is_stream else counts
                self.is_stated, counted_to = "output" in counts, end
        if self._is_stream or not self._counts:
            for found in providers.WRITTEN_TEXT.finditer(text):
                self._written, self._pieces = self._written + len(found[1]), self._pieces + 1
                self.is_stated &= found.start() < counted_to
        else:
            self.is_stated = True

    def usage(self, estimate: Usage) -> Usage | None:
        """At the end. The estimate stands in for what is not known. None if nothing is."""
        self._read(self._unread)
        count = self._counts.get
        if not self._counts and not self._written:
            return None
        seen = max(self._pieces, -(-self._written // _BYTES_A_TOKEN))  # Each piece of a stream is at least a token.
        if "input" not in self._counts:
            least = 0 if self._is_stream else estimate.output_tokens  # The work may go on in the background.
            received = max(least, seen, count("output", 0), count("total", 0) - estimate.input_tokens)
            return estimate._replace(output_tokens=received)
        sent, within = count("input", 0) + count("tool_input", 0), min(count("cached_within", 0), count("input", 0))
        cached, written = count("cached", 0), count("written", 0)
        # Some leave thinking out of all but the total.
        received = max(count("output", 0), count("total", 0) - sent - cached - written)
        if self._is_stream and not (self.is_stated and self._pieces):
            received = max(received, seen)
        return Usage(sent - within + written, cached + within, received, written + count("written_within", 0))


def _count_of(value: Any) -> int | None:
    """Some servers take, or give, a count as a float or as text."""
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 15:
        value = int(value)
    return int(value) if type(value) in (int, float) and 0 <= value <= MAX_COUNT // 16 else None


def _counts(usage: Mapping[str, Any]) -> dict[str, int]:
    """By meaning. Anthropic's `iterations` include work that its other counts leave out."""
    fields = dict(usage)
    for name in ("prompt_tokens_details", "input_tokens_details"):
        if isinstance(details := usage.get(name), dict):
            fields |= details
    counts = {_MEANINGS[name]: n for name in fields if name in _MEANINGS and (n := _count_of(fields[name])) is not None}
    if isinstance(iterations := usage.get("iterations"), list):
        parts = [_counts(each | {"iterations": None}) for each in iterations if isinstance(each, dict)]
        for meaning in {meaning for part in parts for meaning in part}:
            total = min(sum(part.get(meaning, 0) for part in parts), MAX_COUNT // 16)
            counts[meaning] = max(counts.get(meaning, 0), total)
    return counts
