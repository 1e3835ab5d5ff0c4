"""A request as an ASGI scope, and its application's routes: the one that it will take, and their 429s in OpenAPI."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, TypeAlias

from .._http.addresses import USUAL_HEADERS, Clients
from .._http.paths import is_below, normal, without_origin
from .._http.request import BaseRequest, Request, RouteId, name_of
from .._http.request_limiter import RequestLimiter
from .._http.rule_set import Passed
from ._views import Exemptions, is_exempt

Scope: TypeAlias = MutableMapping[str, Any]
POLICY_VIOLATION = 1008  # The code with which a refused WebSocket is closed.
_FORWARDING = {name.encode() for name in USUAL_HEADERS}


class RouteMatch(NamedTuple):
    template: str
    params: Mapping[str, Any]
    endpoint: object


NO_MATCH = RouteMatch("", {}, None)


class ScopeRequest(BaseRequest):
    def __init__(self, scope: Scope, app: object) -> None:
        self.source = self.native = scope
        self._app = app
        self.method = scope.get("method", "GET")
        self.peer = client[0] or "" if (client := scope.get("client")) else ""

    def route_id(self) -> RouteId:
        return _route_id(self.source, self._app)

    def header(self, name: str) -> str | None:
        wanted = name.lower().encode()
        values = [value for field, value in self.source["headers"] if field == wanted]
        return (b";" if wanted == b"cookie" else b",").join(values).decode("latin-1") if values else None

    def may_be_forwarded(self) -> bool:
        return _may_be_forwarded(self.source, self.clients)

    @property
    def user(self) -> str | None:
        """From authentication middleware, or from `request.state.user`."""
        return name_of(self.source.get("user")) or name_of(self.source.get("state", {}).get("user"))

    @property
    def route(self) -> str:
        return self.match().template

    def match(self) -> RouteMatch:
        """Middleware mostly runs before routing, so it looks the route up as the framework will."""
        scope = self.source
        if "route_handler" in scope:  # Litestar routes first.
            return RouteMatch(scope.get("path_template", ""), scope["path_params"], scope["route_handler"].fn)
        app, path, mount = application(scope.get("app", self._app)), self.raw_path(), self.mount()
        is_websocket = scope["type"] == "websocket"
        if "endpoint" in scope and is_starlette(wrapped := application(self._app)):
            app = wrapped  # Around a mounted application, the scope still names the outer one.
        if hasattr(app, "url_map"):
            return _match_in_quart(app, without_origin(path).removeprefix(mount), self.method.upper(), is_websocket)
        if not is_starlette(app):
            return NO_MATCH
        path = path.removeprefix(mount) if is_below(path, mount) else path
        return _match(app.routes, path, None if is_websocket else self.method, self)

    def knows_routes(self) -> bool:
        app = application(self.source.get("app", self._app))
        return "route_handler" in self.source or hasattr(app, "url_map") or is_starlette(app)

    def param(self, name: str) -> object:
        routed = self.source.get("path_params") or {}  # Under a mount, these may be only the mount's own.
        return routed[name] if name in routed else self.match().params.get(name)

    def query(self) -> str:
        query: bytes = self.source.get("query_string", b"")
        return query.decode("latin-1")

    def raw_path(self) -> str:
        path: str = self.source["path"]
        return path

    def mount(self) -> str:
        """The application's own setting replaces the server's, but only after middleware around it has run."""
        mount: str = self.source.get("root_path", "")
        return mount if "endpoint" in self.source else self._own_mount() or mount

    def _own_mount(self) -> str:
        """A prefix that the application is told of by its settings, and that a request may have or leave out."""
        app = application(self.source.get("app", self._app))
        if hasattr(app, "openapi_url"):  # In Quart, root_path is a folder.
            return getattr(app, "root_path", "") or ""
        if hasattr(app, "get_response_async"):
            return sys.modules["django.conf"].settings.FORCE_SCRIPT_NAME or ""
        return ""

    def path_key(self) -> str:
        path, mount = self.raw_path(), self._own_mount().rstrip("/")
        if "app" not in self.source and mount == self.source.get("root_path"):  # The server adds it to every path.
            return normal(path)
        return normal(path.removeprefix(mount) if is_below(path, mount) else path)


def pass_by_address(limiter: RequestLimiter, scope: Scope, app: object, group: object = None) -> Passed | None:
    """`pass_at_once` for a request's first adapter, where the key is its peer. It saves making a `ScopeRequest`."""
    if not (limiter.is_plain and limiter.is_enabled) or Exemptions.exist:
        return None
    shortcut = limiter.own_shortcut or limiter.rules().shortcut_for(_route_id(scope, app), None)
    peer = scope.get("client")
    if not (shortcut and shortcut.is_by_address and peer) or scope.get("method") == "OPTIONS":
        return None
    client = shortcut.clients.parse(peer[0] or "")
    if client.may_forward and _may_be_forwarded(scope, shortcut.clients):
        return None
    return shortcut.take(client.key, group)


def _route_id(scope: Scope, app: object) -> RouteId:
    return scope.get("method"), scope["path"], scope.get("root_path"), "endpoint" in scope, id(app)


def _may_be_forwarded(scope: Scope, clients: Clients) -> bool:
    return clients.header not in USUAL_HEADERS or not _FORWARDING.isdisjoint(dict(scope["headers"]))


def application(app: Any) -> Any:
    """The one inside any middleware."""
    while not hasattr(app, "routes") and hasattr(app, "app"):
        app = app.app
    return getattr(app, "__self__", app)  # Quart's way is to wrap a method.


def is_starlette(app: Any) -> bool:
    return hasattr(app, "routes") and hasattr(app, "url_path_for")


def _match_in_quart(app: Any, path: str, method: str, is_websocket: bool) -> RouteMatch:
    from werkzeug.exceptions import HTTPException

    try:
        rule, params = app.url_map.bind("").match(path, method, return_rule=True, websocket=is_websocket)
    except HTTPException:
        return NO_MATCH
    return RouteMatch(rule.rule, params, app.view_functions.get(rule.endpoint))


def each_route(routes: Any) -> Iterator[Any]:
    """Newer versions of FastAPI keep an included router's routes inside it."""
    yield from getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)(routes)


def _takes(route: Any, method: str | None) -> bool:
    """The method of a WebSocket is None. Its routes, like mounts, have no `methods`."""
    route = getattr(route, "original_route", route)
    if hasattr(route, "methods"):
        return method is not None and method in (route.methods or [method])
    return method is None or hasattr(route, "routes")


def _view(endpoint: object, method: str | None) -> object:
    """An endpoint that is a class has a function for each method, which may be exempt by itself."""
    function = getattr(endpoint, (method or "").lower(), None) if isinstance(endpoint, type) else None
    return function if is_exempt(function) else endpoint


def _match(routes: Any, path: str, method: str | None, request: Request) -> RouteMatch:
    for route in each_route(routes):
        if (host := getattr(route, "host_regex", None)) and host.match((request.header("host") or "").split(":")[0]):
            return _match(route.routes, path, method, request)
        found = getattr(route, "path_regex", None) and route.path_regex.match(path)
        if found and _takes(route, method):
            params = {name: route.param_convertors[name].convert(text) for name, text in found.groupdict().items()}
            if not (mounted := getattr(route, "routes", None)):
                return RouteMatch(str(route.path), params, _view(getattr(route, "endpoint", None), method))
            inner = _match(mounted, "/" + params.pop("path"), method, request)
            return RouteMatch(route.path + inner.template, {**params, **inner.params}, inner.endpoint)
    return NO_MATCH


_RESPONSE = {
    "description": "Too Many Requests",
    "headers": {"Retry-After": {"description": "Seconds to wait", "schema": {"type": "integer"}}},
    "content": {"application/problem+json": {"schema": {"type": "object"}}},
}


def document_refusals(app: Any, is_limited: Callable[[Any, str], bool]) -> None:
    """Adds a 429 to each route and method for which the function is true. Other applications are left alone."""
    if hasattr(app, "openapi_schema") and callable(getattr(app, "openapi", None)):
        app.openapi = functools.partial(_describe, app, app.openapi, is_limited)


def _describe(app: Any, describe: Any, is_limited: Callable[[Any, str], bool]) -> dict[str, Any]:
    schema: dict[str, Any] = describe()
    for route in each_route(app.routes):
        for method in getattr(route, "methods", None) or ():
            operation = schema.get("paths", {}).get(route.path_format, {}).get(method.lower())
            if operation is not None and is_limited(route, method):
                operation.setdefault("responses", {}).setdefault("429", _RESPONSE)
    return schema
