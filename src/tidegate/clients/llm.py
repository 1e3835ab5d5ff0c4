"""Pacing for the SDKs of model providers: `OpenAI(http_client=pace(DefaultHttpxClient()))`."""

import functools
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, Unpack, cast

import httpx2

from .._core.errors import RateLimited
from ._httpx import AsyncPacedTransport, PacedTransport, pace_client
from ._llm import LlmOptions, ModelPacer
from ._pacer import LimiterOption, Pacer
from ._tokens import Usage

if TYPE_CHECKING:
    import httpx

__all__ = ["AsyncTransport", "Transport", "Usage", "pace"]

_Client = TypeVar("_Client", bound="httpx2.Client | httpx2.AsyncClient | httpx.Client | httpx.AsyncClient")
_CONNECTIONS = httpx2.Limits(max_connections=1000, max_keepalive_connections=100)  # As in both SDKs.


class _ForLlms:
    _library: Any = httpx2
    _pacer_class: ClassVar[type[Pacer]] = ModelPacer
    _client_options: ClassVar[Mapping[str, Any]] = {"limits": _CONNECTIONS}

    def __init__(self, limiter: LimiterOption = None, *, transport: Any = None, **options: Unpack[LlmOptions]) -> None:
        cast(Any, super()).__init__(limiter, transport=transport, **options)

    async def _exchange(self, request: Any) -> Any:
        try:
            return await cast(Any, super())._exchange(request)
        except (RateLimited, ValueError) as error:
            # Anthropic's SDK takes any error but its own for a failed connection, and tries again.
            if type(error) in (RateLimited, ValueError) and "Anthropic" in request.headers.get("user-agent", ""):
                raise _also_anthropics(cast(Any, type(error)))(*error.args) from error
            raise


@functools.cache
def _also_anthropics(kind: Any) -> Any:
    other = getattr(sys.modules.get("anthropic"), "AnthropicError", Exception)
    return type(kind.__name__, (kind, other), {"__reduce__": lambda self: (kind, self.args)})


class Transport(_ForLlms, PacedTransport[httpx2.BaseTransport], httpx2.BaseTransport):
    """What `pace` puts in an httpx2 client. Given as `transport=`, it loses the client's proxies and socket options."""


class AsyncTransport(_ForLlms, AsyncPacedTransport[httpx2.AsyncBaseTransport], httpx2.AsyncBaseTransport):
    """`Transport` for the SDKs' async clients."""


def pace(client: _Client, limiter: LimiterOption = None, **options: Unpack[LlmOptions]) -> _Client:
    """Keep all that an httpx or httpx2 client sends within the provider's limits and `limiter`'s, and return it.

    Start the names of the limits with `requests`, `tokens`, `input_tokens`, `output_tokens` or `spend`.
    """
    kinds: list[Any] = [Transport, AsyncTransport]
    if (older := sys.modules.get("httpx")) and isinstance(client, older.Client | older.AsyncClient):
        kinds = [type(kind.__name__, (kind,), {"_library": older}) for kind in kinds]
    pace_client(client, kinds[0], kinds[1], limiter, options)
    return client
