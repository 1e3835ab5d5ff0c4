"""Which of a log's columns to read."""

import difflib
import re
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from .._core.numbers import SECOND, quote
from .._http.addresses import parse_ip
from .formats import Format
from .records import ABSENT, plain
from .times import rough_time

Sample: TypeAlias = Mapping[str, str]  # Each column of a log, with one of its values.

_MOST_LISTED = 25
# Servers' own names for when a request arrived and for its client, which outrank the usual ones beside them.
_ARRIVALS = ("request_creation_time", "startutc", "startlocal", "edgestarttimestamp", "timestamp(ms)")
_CLIENTS = ("request.client_ip", "request.remote_ip", "clienthost", "clientaddr", "c_ip", "downstream_remote_address")
_NGINX_TIMES = ("msec", "time_iso8601", "time_local")
_USUAL = {
    "time": "start_time msec timestamp @timestamp ts time_iso8601 time_local datetime date_time time date created_at "
    "epoch",
    "address": "remote_addr client_ip remote_ip clientip ip ip_address client.ip source.ip httprequest.remoteip "
    "remote_address request.remote_addr",
    "method": "method request.method request_method http.request.method httprequest.requestmethod cs_method "
    "requestmethod clientrequestmethod",
    "path": "x_envoy_origin_path request_uri request.uri uri path url request url.original url.path "
    "httprequest.requesturl cs_uri_stem cs_uri requestpath clientrequesturi clientrequestpath",
    "query": "args query_string url.query cs_uri_query",
    "host": "authority :authority host request.host http_host vhost url.domain x_host_header cs_host cs(host) "
    "requesthost clientrequesthost",
    "status": "status status_code http.response.status_code httprequest.status sc_status downstreamstatus "
    "response_code edgeresponsestatus",
    "user": "remote_user user user_id username cs_username clientusername",
    "header": "request.headers.{} requestheaders.{} request_{} cs({}) http_{} {}",
    "forwarded": "request.headers.x_forwarded_for requestheaders.x_forwarded_for request_x_forwarded_for "
    "cs(x_forwarded_for) http_x_forwarded_for x_forwarded_for request.headers.x_real_ip http_x_real_ip x_real_ip",
    "header:user-agent": "clientrequestuseragent",
    "header:referer": "clientrequestreferer",
}
_NGINX_NAMES = {"time_local": "time", "remote_user": "user", "body_bytes_sent": "bytes", "http_referer": "referer"}
_NGINX_NAMES |= {"http_user_agent": "user_agent"}


class Columns(NamedTuple):
    """Their names, or ABSENT."""

    date: str  # If it has a column of its own, beside the time of day.
    time: str
    duration: str  # If the time is that of the response.
    key: str
    forwarded: str  # The addresses that a proxy has passed on.
    cost: str


class LogOptions(NamedTuple):
    """What the command line asks for."""

    files: tuple[str, ...]
    format: str | None
    tz: str | None
    date_order: str | None
    time_unit: str | None
    trusted_proxies: tuple[str, ...]
    time: str | None
    key: str | None
    cost: str | None
    named: Mapping[str, str] = {}  # The columns that options such as --path gave, for a policy.

    def time_names(self) -> set[str]:
        return {plain(self.time)} if self.time else {*_ARRIVALS, *_USUAL["time"].split()}

    def choose(self, sample: Sample, log_format: Format, for_policy: bool) -> Columns:
        time, key, cost = (_given(sample, option, getattr(self, option)) for option in ("time", "key", "cost"))
        is_split = time in ("", "date", "time") and _is_split(sample, is_date_named=time == "date")
        if is_split:
            sample = {**sample, "time": f"{sample['date']} {sample['time']}"}
            del sample["date"]
        time = "time" if is_split and time else time or _time_in(sample)
        duration = log_format.duration or ("request_time" if time in _NGINX_TIMES else ABSENT)
        if not key and (log_format.syntax != "table" or for_policy):  # A table need not be of web requests.
            key = _address_in(sample)
        if (forwarded := _usual("forwarded", sample)) == ABSENT:
            forwarded = self.column_for("header:x-forwarded-for", sample, log_format)
        return Columns(
            "date" if is_split and time == "time" else ABSENT,
            time,
            duration if duration in sample and not self.time else ABSENT,
            key or ABSENT,
            ABSENT if self.key or for_policy or key in ("", forwarded) else forwarded,
            cost or ABSENT,
        )

    def column_for(self, meaning: str, sample: Sample, log_format: Format) -> str:
        """Of "method", "path", "query", "host", "status", "user" or "header:NAME"."""
        name = _given(sample, meaning, self.named.get(meaning)) or _usual(meaning, sample)
        may_come_later = name == ABSENT and meaning.startswith("header:") and log_format.syntax == "json"
        return log_format.header.format(plain(meaning.removeprefix("header:"))) if may_come_later else name


def _given(sample: Sample, option: str, name: str | None) -> str:
    if not name:
        return ""
    if found := next((each for each in (plain(name), _NGINX_NAMES.get(plain(name))) if each in sample), None):
        return found
    raise ValueError(f"--{option}: there is no column {quote(name)}; {_listed(sample, option, name)}")


def _names_for(meaning: str) -> list[str]:
    kind, _, header = meaning.partition(":")
    return [name.format(plain(header)) for each in (kind, meaning) for name in _USUAL.get(each, "").split()]


def _usual(meaning: str, sample: Sample) -> str:
    return next((name for name in _names_for(meaning) if name in sample), ABSENT)


def _is_split(sample: Sample, is_date_named: bool) -> bool:
    """Whether the time of day has a column of its own. A spreadsheet may have added midnight to the date."""
    date, clock = sample.get("date", ""), sample.get("time", "")
    is_whole = clock in date or (is_date_named and ":" in date)
    return bool(date and re.match(r"\d\d?:\d\d", clock)) and not is_whole


def _time_in(sample: Sample) -> str:
    times = {name: time for name, value in sample.items() if (time := rough_time(value)) is not None}
    usual = [name for name in (*_ARRIVALS, *_names_for("time")) if name in times]
    dated = [name for name in times if not sample[name].replace(".", "").isdecimal()]  # A number may be an id.
    named = _usual("time", sample)
    found = usual or (dated if named == ABSENT else [])
    if found and (found[0] in _ARRIVALS or all(abs(times[name] - times[found[0]]) <= SECOND for name in found)):
        return found[0]
    if not usual and not dated and named != ABSENT:
        return named  # Reading it will say what is wrong with it.
    raise ValueError(f"name the column of the requests' times with --time; {_listed(sample, 'time', 'time')}")


def _address_in(sample: Sample) -> str:
    names = [name for name in (*_CLIENTS, *_names_for("address")) if name in sample]
    found = {name: ip for name in names if (ip := parse_ip(sample[name][-100:].split(",")[-1].strip()))}
    if len(set(found.values())) > 1 and found.keys().isdisjoint(_CLIENTS):
        raise ValueError(f"{' and '.join(found)} hold different addresses; name the client's column with --key")
    return next((name for name in (*found, *names, _usual("forwarded", sample)) if name != ABSENT), "")


def _listed(sample: Sample, option: str, wanted: str) -> str:
    """The likeliest first, by their values and their names."""

    def likeness(name: str) -> float:
        value = sample[name][:100]
        fits = rough_time(value) is not None if option == "time" else option == "key" and bool(parse_ip(value))
        return fits + (plain(wanted) in name) + difflib.SequenceMatcher(None, plain(wanted), name).quick_ratio()

    names = sorted(list(sample)[:5000], key=likeness, reverse=True)
    more = f" and {len(sample) - _MOST_LISTED:,} more" if len(sample) > _MOST_LISTED else ""
    return f"the columns are {', '.join(name[:80] for name in names[:_MOST_LISTED])}{more}"
