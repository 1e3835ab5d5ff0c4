"""One small application in each framework, and a client for it.

`/users/ID` says what remains, `/status/CODE` answers with that status, `/headers` sets `OWN_HEADERS`,
`/boom` raises, and `/stream` calls `during` before each of three chunks.
"""

import fastapi
import flask
from fastapi.responses import PlainTextResponse, StreamingResponse

from tidegate._core.clock import steady_now
from tidegate._core.numbers import SECOND
from tidegate._limiter.admission import RENEWER
from tidegate.web import asgi, decision_of, wsgi
from tidegate.web import fastapi as for_fastapi
from tidegate.web import flask as for_flask

from tests.support.http import asgi_client, wsgi_client

DJANGO_KINDS = ["django", "django-async", "django-middleware", "django-middleware-async", "drf", "ninja", "ninja-async"]
KINDS = ["asgi", "litestar", "quart", "wsgi", "fastapi", "flask", "flask-async", *DJANGO_KINDS]
OWN_HEADERS = {"X-RateLimit-Remaining": "77"}


def remaining(request):
    decision = decision_of(request)
    return "exempt" if decision is None else str(decision.remaining)


def outlast_a_lease(clock):
    """One of 30 s, with the rounds of renewal that would come in that time."""
    for seconds in (20, 40):
        clock.advance(20)
        RENEWER.renew_due(steady_now() + seconds * SECOND)


def chunks(during):
    for _ in range(3):
        during()
        yield b"chunk"


async def chunks_async(during):
    for chunk in chunks(during):
        yield chunk


def boom(*_, **__):
    raise KeyError("boom")


def fastapi_app(during, dependencies=()):
    app, router = fastapi.FastAPI(), fastapi.APIRouter(dependencies=dependencies)

    @router.api_route("/users/{id}", methods=["GET", "OPTIONS"])
    def user(request: fastapi.Request):
        return PlainTextResponse(remaining(request))

    router.get("/status/{code}")(lambda code: PlainTextResponse("", int(code)))
    router.get("/headers")(lambda: PlainTextResponse("", headers=OWN_HEADERS))
    router.get("/boom")(lambda: boom())
    router.get("/stream")(lambda: StreamingResponse(chunks_async(during)))
    app.include_router(router)
    return app


def flask_app(during, decorate=lambda view: view):
    app = flask.Flask(__name__)
    app.route("/users/<id>", endpoint="user", methods=["GET", "OPTIONS"])(decorate(lambda id: remaining(flask.request)))
    app.route("/status/<int:code>", endpoint="status")(
        decorate(lambda code: ("", 200) if code == 200 else flask.abort(code))
    )
    app.route("/headers", endpoint="headers")(decorate(lambda: ("", OWN_HEADERS)))
    app.route("/boom")(decorate(boom))
    app.route("/stream", endpoint="stream")(decorate(lambda: chunks(during)))
    return app


def as_async(decorate):
    def decorate_async(view):
        async def view_async(*args, **kwargs):
            return view(*args, **kwargs)

        return decorate(view_async)

    return decorate_async


def build(kind, source, during=bool, **options):
    match kind:
        case "asgi":
            return asgi_client(asgi.RateLimitMiddleware(fastapi_app(during), source, **options))
        case "litestar" | "quart":
            from tests.support import other_frameworks

            return asgi_client(getattr(other_frameworks, f"{kind}_app")(during, source, options))
        case "wsgi":
            return wsgi_client(wsgi.RateLimitMiddleware(flask_app(during), source, **options))
        case "fastapi":
            app = fastapi_app(during, [fastapi.Depends(for_fastapi.RateLimit(source, **options))])
            for_fastapi.install(app)
            return asgi_client(app)
        case "flask" | "flask-async":
            decorate = for_flask.rate_limit(source, **options)
            return wsgi_client(flask_app(during, decorate if kind == "flask" else as_async(decorate)))
        case _:
            from tests.support import django_apps

            return django_apps.build(kind, source, during, options)


def nested(outer, inner, **options):
    app = fastapi_app(bool, [fastapi.Depends(inner)])
    app.add_middleware(asgi.RateLimitMiddleware, outer, **options)
    for_fastapi.install(app)
    return asgi_client(app)
