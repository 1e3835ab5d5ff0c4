"""The client's address. Only proxies that have been named are believed."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from .._core.numbers import quote, whole
from .._runtime.log import WarnOnce

K = TypeVar("K")
T = TypeVar("T")
Ip: TypeAlias = IPv4Address | IPv6Address
Network: TypeAlias = IPv4Network | IPv6Network
HeaderReader: TypeAlias = Callable[[str], str | None]

_LONGEST = 100
_LONGEST_KEPT = 500
_MOST_KNOWN = 16_384
_WITH_PORT = re.compile(r"\[([^\]]*)\](?::[\w.-]*)?|([\d.]+):[\w.-]*")
USUAL_HEADERS = ("x-forwarded-for", "forwarded", "x-real-ip")


class UndeclaredProxy(RuntimeError):
    """The client's address cannot be known."""


class Client(NamedTuple):
    key: str
    ip: Ip | None
    is_proxy: bool
    may_forward: bool  # If not, no header need be read.


def parse_ip(text: str) -> Ip | None:
    """It drops a port, brackets and a zone, and unwraps an IPv4 address that is mapped into IPv6."""
    match = _WITH_PORT.fullmatch(text)
    address = (match[1] or match[2] or "" if match else text).partition("%")[0]
    try:
        ip = ip_address(address)
    except ValueError:
        # Some proxies put a port after an IPv6 address with no brackets.
        bare = None if match else re.fullmatch(r"(.*:.*):\d{1,5}", address)
        return parse_ip(f"[{bare[1]}]") if bare and "]" not in address else None
    return getattr(ip, "ipv4_mapped", None) or ip


class Recent(dict[K, T]):
    """What has been worked out from a client's text. It is bounded, whatever clients send."""

    def __init__(self, most: int) -> None:
        self._most = most

    def keep(self, key: K, value: T, length: int) -> T:
        if len(self) >= self._most:
            self.clear()
        if length <= _LONGEST_KEPT:
            self[key] = value
        return value


class RangeMap(Generic[T]):
    """Values by address range, in which a look-up does not slow down with the number of ranges."""

    def __init__(self) -> None:
        self._by_shape: dict[tuple[int, int], dict[int, list[T]]] = {}  # By version and mask, and then by start.

    def add(self, network: Network, value: T) -> None:
        starts = self._by_shape.setdefault((network.version, int(network.netmask)), {})
        starts.setdefault(int(network.network_address), []).append(value)

    def find(self, ip: Ip | None) -> list[T]:
        found: list[T] = []
        for (version, mask), starts in self._by_shape.items():
            if ip is not None and version == ip.version:
                found += starts.get(int(ip) & mask, ())
        return found


class Ranges(RangeMap[bool]):
    def __init__(self, ranges: Iterable[str]) -> None:
        super().__init__()
        self.networks = frozenset(map(_network, ranges))
        for network in self.networks:
            self.add(network, True)

    def __bool__(self) -> bool:
        return bool(self.networks)

    def __contains__(self, ip: Ip | None) -> bool:
        return bool(self.find(ip))


def _network(text: str) -> Network:
    try:
        return ip_network(str.strip(text), strict=False)
    except (TypeError, ValueError):
        raise ValueError(f"{quote(text)} is not an address or a range such as 10.0.0.0/8") from None


_PRIVATE = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7")
_LOCAL = ("127.0.0.0/8", "::1", "169.254.0.0/16", "fe80::/10")
_INTERNAL = Ranges([*_PRIVATE, *_LOCAL])


def _name(client: Client) -> str:
    """As `trusted_proxies` would have it."""
    return "unix" if client.ip is None else str(client.ip)


class Clients:
    """Finds the client behind a request, under one set of address options."""

    def __init__(
        self,
        trusted_proxies: Iterable[str] | None = None,
        forwarded_header: str = "X-Forwarded-For",
        ipv6_prefix: int = 64,
    ) -> None:
        names = [trusted_proxies] if isinstance(trusted_proxies, str) else list(map(str, trusted_proxies or ()))
        self.is_declared = trusted_proxies is not None
        self.options: dict[str, Any] = {
            "trusted_proxies": names if self.is_declared else None,
            "forwarded_header": forwarded_header,
            "ipv6_prefix": ipv6_prefix,
        }
        self._reads_headers = bool(names) or not self.is_declared
        if "private" in names:
            names = [*(name for name in names if name != "private"), *_PRIVATE, *_LOCAL, "unix"]
        self._trusts_unix = "unix" in names
        self.trusted = Ranges(name for name in names if name != "unix")
        self.header = forwarded_header.lower()
        self._prefix = whole(ipv6_prefix, "ipv6_prefix", least=1, most=128)
        self.is_default = (self.is_declared, self.header, self._prefix) == (False, "x-forwarded-for", 64)
        self._log_error, self._warn_of_proxy = WarnOnce(), WarnOnce()
        self.parse = functools.lru_cache(_MOST_KNOWN)(self._read)
        self._known: Recent[tuple[str, str], Client] = Recent(_MOST_KNOWN)  # By the peer and the value of the header.

    def _read(self, text: str) -> Client:
        if (ip := parse_ip(text)) is None:
            return Client(text or "unknown", None, self._trusts_unix and not text, self._reads_headers and not text)
        key, is_proxy = ip if ip.version == 4 else ip_network((ip, self._prefix), strict=False), ip in self.trusted
        return Client(str(key), ip, is_proxy, is_proxy or (self._reads_headers and ip in _INTERNAL))

    def of(self, sender: str, read_header: HeaderReader, is_live: bool) -> Client:
        """A request that is not live is from a log, and is no cause for an error or a warning."""
        peer = self.parse(sender)
        if not peer.may_forward:
            return peer
        if not self.is_declared:
            if is_live:
                self._refuse_to_guess(read_header, peer)
            return peer
        value = read_header(self.header) or ""
        if client := self._known.get((sender, value)):
            return client
        client, unused = self._walk(peer, value)
        if is_live and client.may_forward and (unused if value else self.unapplied_header(read_header, peer)):
            self.warn_of_proxy(client)
        return self._known.keep((sender, value), client, len(value)) if value else client

    def _walk(self, client: Client, value: str) -> tuple[Client, str]:
        """Back through the trusted proxies, as far as the entries make sense. It also gives the first one not used."""
        for entry in hops(self.header, value):
            if entry == "unix:" and self._trusts_unix:  # nginx's word for a peer on a Unix socket.
                continue
            earlier = self.parse(entry if len(entry) <= _LONGEST else "unknown")
            if not (earlier.ip and client.is_proxy):
                is_applied = earlier.ip and earlier.ip == client.ip  # The server has read the header already.
                return client, "" if is_applied else entry
            client = earlier
        return client, ""

    def warn_of_proxy(self, proxy: Client) -> None:
        self._warn_of_proxy(
            "%s forwards requests whose clients are unknown, so they share its budget; if it is your own proxy, "
            "list it in trusted_proxies, and have it write the client's address in %s, or set forwarded_header",
            _name(proxy),
            self.header,
        )

    def unapplied_header(self, read_header: HeaderReader, peer: Client) -> str | None:
        """The name of a forwarding header, if it has one. One that names the peer has been applied by the server."""
        values = {name: value for name in (self.header, *USUAL_HEADERS) if (value := read_header(name))}
        named = (self.parse(entry[:_LONGEST]).ip for name, value in values.items() for entry in hops(name, value))
        return None if peer.ip and peer.ip in named else next(iter(values), None)

    def _refuse_to_guess(self, read_header: HeaderReader, peer: Client) -> None:
        if header := self.unapplied_header(read_header, peer):
            also = "" if header == self.header else f', forwarded_header="{header}"'
            message = (
                f"a request from {_name(peer)} has the header {header}, so its client's address is unknown; if that is "
                f'your proxy, give the adapter or the policy trusted_proxies=["{_name(peer)}"]{also}, or ["private"] '
                "for any on a private network; to ignore the header, give trusted_proxies=[]"
            )
            self._log_error("%s", message)  # In production, Django logs no error unless it is told to.
            raise UndeclaredProxy(message)


_MOST_HOPS = 50
# These match reversed text, in which an escaped quote comes before its backslash.
_QUOTED = r'"(?:[^"]|"\\)*+"'
_ELEMENT = re.compile(rf'(?:{_QUOTED}|[^,"])*+')
_PAIR = re.compile(rf'(?:{_QUOTED}|[^;"])++')


def hops(header: str, value: str) -> Iterator[str]:
    """The entries of a header that proxies append to: each an address, or whatever stood in its place.

    They are read from the right, where nothing that the client wrote can reach, not even an unclosed quote.
    """
    if header == "forwarded":
        return _forwarded_hops(value)
    entries = map(str.strip, reversed(value.rsplit(",", _MOST_HOPS)))
    return map(_bracketed, entries) if header == "cloudfront-viewer-address" else entries


def _bracketed(entry: str) -> str:
    """CloudFront always adds the port, and with no brackets, so that it can look like the end of an IPv6 address."""
    address, _, port = entry.rpartition(":")
    return f"[{address}]:{port}" if ":" in address and "[" not in address and not address.endswith(":") else entry


def _forwarded_hops(value: str) -> Iterator[str]:
    """RFC 7239, in which a quoted value may hold commas, semicolons and escaped quotes."""
    backwards, start = value[::-1], 0
    for _ in range(_MOST_HOPS):
        end = found.end() if (found := _ELEMENT.match(backwards, start)) else start
        if backwards[end : end + 1] == '"':
            yield backwards[start:][::-1]
            return
        pairs = [pair[::-1].partition("=") for pair in _PAIR.findall(backwards, start, end)]
        nodes = [node.strip() for name, _, node in pairs if name.strip().lower() == "for"]
        yield re.sub(r"\\(.)", r"\1", nodes[0].strip('"')) if len(nodes) == 1 else backwards[start:end][::-1].strip()
        if (start := end + 1) > len(backwards):
            return
