"""The table of log formats, and splitting lines by a format's pattern, which is written as nginx's `log_format` is.

To add a format, add an entry here, and the names of its columns to columns.py.
"""

import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Literal, NamedTuple
from urllib.parse import unquote

from .._core.numbers import quote
from .lines import LogLine, unescape
from .records import ABSENT, Records
from .times import PARTS_OF_TIME, REST_OF_TIME


class Format(NamedTuple):
    name: str
    syntax: Literal["pattern", "json", "w3c", "table"]
    sign: str = ""  # A regex for what tells its lines from those of a format further down.
    decode: Callable[[str], str] = str  # Undoes the escapes in a value.
    duration: str = ""  # If a line's time is that of the response, the column of how long the request took.
    pattern: tuple[str, ...] = ()  # As in nginx's log_format. A line may stop after any of these parts.
    shapes: Mapping[str, str] = {}  # A regex for each variable that the text around it does not pin down.
    header: str = "request.headers.{}"  # In JSON, the column for a header that none of the first lines has.


_ADDRESS = r"(?>\d[\d.]{6,14}+(?::\d+|)|\[?[\da-fA-F]{0,4}+:[\da-fA-F]{0,4}+:[\w.:%\]]*|unix:)(?![\w.-])"
_CLIENT_FOLLOWS = rf"(?= {_ADDRESS}| (?!- )[\w.-]+ \S+ \S+ \[)"
_HOST = rf"(?:[\w.-]++:\d++|(?!{_ADDRESS}|- )[\w.-]++){_CLIENT_FOLLOWS}"  # An address with no port may be a client's.
_COMMON_SHAPES = {
    "host": rf"(?=\S++ - )|{_HOST}|",
    # Two addresses with no comma are taken together, and so refused, since either may be the client's.
    "remote_addr": rf" ?(?:[\d.]++(?= -)|(?:[^\s,\"]++, ?)*{_ADDRESS}(?: {_ADDRESS})*(?= )|[\w.-]+(?= \S+ \S+ \[))",
    "ident": r"\S+",
    "time": r"[^\]\n]{8,60}",
    "bytes": r"\d+|-",
}
_COMMON = ("$host$remote_addr $ident $user [$time]", ' "$request"', " $status $bytes", ' "$referer" "$user_agent"')
_COMBINED = Format("", "pattern", "", unescape, "", (*_COMMON, ' "$http_x_forwarded_for"'), _COMMON_SHAPES)
_INGRESS = (
    " $request_length $request_time [$proxy_upstream_name]",
    " [$proxy_alternative_upstream_name] $upstream_addr $upstream_response_length $upstream_response_time "
    "$upstream_status $req_id",
)
_TRAEFIK = ' $count "$router" "$server_url" ${duration}ms'
_HAPROXY = (
    "$remote_addr:$remote_port [$time] $frontend $backend/$server $timers $status $bytes $request_cookie "
    '$response_cookie $termination_state $connections $queues $captures"$request'
)
# HAProxy cuts a long line within the request, and so leaves out the last quote.
_HAPROXY_SHAPES = {"captures": r"(?:\{[^}]*\} ){0,2}", "request": r'[^"\n]*'}
_ENVOY = (
    '[$time] "$method $path $protocol" $status $response_flags {}$bytes_received $bytes $duration '
    '$upstream_service_time "$http_x_forwarded_for" "$user_agent" "$http_x_request_id" "$host" "$upstream_host"'
)
_ISTIO = _ENVOY.format('$response_code_details $termination_details "$upstream_failure" ') + (
    " $upstream_cluster $upstream_local_address $local_address $remote_addr $server_name $route_name"
)
_ENVOY_SHAPES = {"method": "[A-Z-]{2,}", "bytes_received": r"\d+"}  # A TCP connection has the method "-".
_ELB = (
    "$time $elb $remote_addr:$remote_port $target $request_processing_time $target_processing_time "
    '$response_processing_time $status $target_status $bytes_received $bytes "$request"'
)
_ALB = ' $ssl_cipher $ssl_protocol $target_group "$trace_id" "$domain_name" "$certificate" $rule_priority '
_ALB_PARTS = ("$type " + _ELB, ' "$user_agent"', _ALB + '$request_creation_time "')

_TABLE = [
    _COMBINED._replace(
        name="ingress-nginx", sign=r'" \d+ \d+\.\d+ \[', duration="request_time", pattern=(*_COMMON, *_INGRESS)
    ),
    _COMBINED._replace(name="traefik", sign=r'" \d+ms\s*$', pattern=(*_COMMON, _TRAEFIK)),
    _COMBINED._replace(
        name="vhost", sign=rf"^\s*+{_HOST}", shapes=_COMMON_SHAPES | {"host": rf"(?:\S*[^\s,]{_CLIENT_FOLLOWS})?"}
    ),
    _COMBINED._replace(name="combined", sign=r'" \d{3} \S+ "'),
    _COMBINED._replace(name="common"),
    Format("haproxy", "pattern", pattern=(_HAPROXY,), shapes=_HAPROXY_SHAPES),
    Format("istio", "pattern", pattern=(_ISTIO,), shapes=_ENVOY_SHAPES),
    Format("envoy", "pattern", pattern=(_ENVOY.format(""),), shapes=_ENVOY_SHAPES),
    Format("alb", "pattern", decode=unescape, pattern=_ALB_PARTS, shapes={"type": "https?|h2|grpcs?|wss?"}),
    Format("elb", "pattern", decode=unescape, pattern=(_ELB, ' "$user_agent"'), shapes={"time": r"\d{4}-\S+"}),
    Format("cloudfront", "w3c", "(?i)x-edge-location", unquote, duration="time_taken"),
    Format("w3c", "w3c", duration="time_taken"),
    Format("caddy", "json", r'"request": ?\{\s*"(?:remote|client)_', duration="duration"),
    Format("traefik-json", "json", '"DownstreamStatus"', header="request_{}"),
    Format("envoy-json", "json", '"downstream_remote_address"'),
    Format("cloudflare", "json", '"EdgeStartTimestamp"', header="requestheaders.{}"),
    Format("cloudfront-json", "json", '"cs[-_]uri[-_]stem"', unquote, duration="time_taken"),
    Format("json", "json"),
    Format("csv", "table"),
]
FORMATS = {each.name: each for each in _TABLE}


_LONGEST_PATTERN = 4000
_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|(\w+))", re.ASCII)
_TIMES = {"time": "", "time_local": r"[\w/]{11}:[\d:]{8}", "time_iso8601": r"[\d-]{10}T[\d:]{8}", "msec": r"\d{9,}"}
_AFTER_TIME = (*PARTS_OF_TIME, "clock", "hour", "ms", "millis", "fraction")
_SHAPES = _TIMES | {"status": r"-?\d{1,3}|-", "is_args": r"\??"}
# For variables that run straight into the next, as in $host$uri$is_args$args.
_OPEN_SHAPES = dict.fromkeys(["host", "http_host", "server_name"], r"[^/\s]*") | {"uri": r"[^?\s]*"}
_LIST = rf"\S*(?:(?<=,) (?:{_ADDRESS},?|\S+,(?= )|[\d.-]+)| : \S+)*"  # Of proxies, or of the upstream servers tried.
_METHOD_AND_PATH = r'(?=(?P<method>[A-Z]+) (?P<path>\S+(?= HTTP/)|[^"\s]+)|)'


def named_format(text: str) -> Format:
    """What --format stands for: a name, a pattern, or a whole `log_format` directive."""
    if known := FORMATS.get(text.strip().lower()):
        return known
    if not _VARIABLE.search(text) or len(text) > _LONGEST_PATTERN:
        raise ValueError(
            f"--format {quote(text)} is neither one of {', '.join(FORMATS)}, nor an nginx log_format string of up to "
            f"{_LONGEST_PATTERN:,} characters, such as '$remote_addr [$time_local]'. Put a string in single quotes, "
            "so that the shell leaves each $ alone"
        )
    if directive := re.fullmatch(r"\s*(?:log_format\s+\w+\s+(?:escape=\w+\s+)?(?=['\"])|(?='))(.*?);?\s*", text, re.S):
        text = "".join(shlex.split(directive[1]))
    return Format("log_format", "pattern", decode=unescape, pattern=(unescape(text).strip(),))


def pattern_records(log_format: Format, times: Collection[str], wanted: list[str], lines: Iterable[LogLine]) -> Records:
    """`times` are the variables that may hold one. If any columns are `wanted`, only those are found."""
    match, mismatch = _compile(log_format, times, wanted).match, f"it is not in the format {log_format.name}"
    return ((number, match(text) or mismatch) for number, text in lines if not text.isspace())


def _compile(log_format: Format, times: Collection[str], wanted: list[str]) -> re.Pattern[str]:
    """A regex with a group for each variable. No group gives back what it took, so matching takes linear time."""
    parts, captured = [], set[str]()
    for part in log_format.pattern:
        start, *pieces = _VARIABLE.split(part)
        names = [(braced or bare).lower() for braced, bare in zip(pieces[::3], pieces[1::3], strict=True)]
        source = re.escape(start)
        for name, after, following in zip(names, pieces[2::3], [*names[1:], ""], strict=True):
            if name == "request" and captured.isdisjoint(["method", "path"]):
                source += _METHOD_AND_PATH if not wanted or {"method", "path"}.intersection(wanted) else ""
                captured |= {"method", "path"}
            shape = f"(?>{log_format.shapes.get(name) or _SHAPES.get(name) or _shape(name, after, following)})"
            if name in captured or name[0].isdigit():
                source += shape
            elif name in times and name not in log_format.shapes:
                # It is read whole, even where the pattern gives its zone or its fraction to the next variable.
                rest = REST_OF_TIME.replace("[.,]", "[.]") if after.startswith(",") else REST_OF_TIME
                source += f"(?=(?P<{name}>{shape}{rest}))"
                source += shape if following in _AFTER_TIME else f"(?:(?P={name})|{shape})"
            else:
                source += f"(?P<{name}>{shape})" if not wanted or name in wanted else shape
            captured.add(name)
            source += re.escape(after)
        parts.append(source)
    return re.compile(r"\s*+" + "(?:".join(parts) + "|)" * (len(parts) - 1) + f"(?:(?P<{ABSENT}>(?!))|)")


def _shape(name: str, after: str, following: str) -> str:
    """A regex for a variable's value, by the text between it and the following variable."""
    if not after and following:
        if name not in _OPEN_SHAPES:
            raise ValueError(f"--format has nothing between ${name} and ${following} to tell them apart")
        return _OPEN_SHAPES[name]
    if not after:
        return r"(?:.*\S)?"
    if after == ":" and name.endswith("addr"):  # IPv6 has colons of its own.
        return r"[\w.:%\[\]-]{1,100}(?=:\d)"
    if after[0] == " " and name == "request":
        return r"\S+ \S+ HTTP/\S+|\S*"
    if after == " ":
        return _LIST
    end, first = re.escape(after), re.escape(after[0])
    if name.endswith("user") and following in _TIMES and after == " [":  # A name may hold spaces and brackets.
        end += r"[\w/., -]{8,30}:\d"
    if after[0] == '"':  # The first branch is three times as quick, and serves a value with no quote in it.
        return rf'[^"]*+(?<!\\)(?={end})|[^"\\\n]*+(?:(?:\\.|(?!{end})")[^"\\\n]*+)*'
    return rf"[^{first}\n]*+(?:(?!{end}){first}[^{first}\n]*+)*"
