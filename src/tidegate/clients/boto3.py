"""Pacing for Amazon Bedrock: `pace(boto3.client("bedrock-runtime"))`."""

from collections.abc import Iterator
from io import BytesIO
from typing import Any, TypeVar, Unpack
from urllib.parse import urlsplit

from botocore.eventstream import EventStream
from botocore.response import StreamingBody

from .._runtime.runtime import BLOCKING, run_sync
from ._hints import plain_headers
from ._llm import LlmOptions, ModelPacer
from ._pacer import LimiterOption, PacedRequest, Sender

__all__ = ["pace"]

_Client = TypeVar("_Client")


class _BotoRequest(Sender):
    never_sent = ("EndpointConnectionError", "ConnectTimeoutError", "ProxyConnectionError")

    def content(self) -> tuple[str, dict[str, str], bytes]:
        """It shows no credential, since a role's keys change, and Bedrock's quotas are the account's."""
        if hasattr(body := self.request.data, "seek"):
            start, body = body.tell(), body.read()
            self.request.data.seek(start)
        return urlsplit(self.request.url).path, {}, body


def _read_along(raw: Any, paced: PacedRequest) -> None:
    read, close = raw.stream, raw.close

    def stream() -> Iterator[bytes]:
        try:
            yield from paced.watch(read(), paced.feed)
        finally:
            run_sync(paced.close())

    vars(raw).update(stream=stream, close=lambda: (close(), run_sync(paced.close())))
    paced.note_reading(False)


def _after_attempt(request_dict: Any, response: Any, caught_exception: Any, attempts: int, **_: Any) -> int | None:
    """To botocore, 0 means to send again, False not to, and None leaves it to its own rules."""
    paced = request_dict["context"].pop("tidegate")
    if not response:
        run_sync(paced.fail(caught_exception))
        return None
    http, parsed = response
    refusal = http.text if http.status_code >= 300 else ""
    again = run_sync(paced.heed(http.status_code, plain_headers(http.headers), refusal, attempts - 1))
    if any(isinstance(each, EventStream) for each in parsed.values()):
        _read_along(http.raw, paced)
        return None
    try:
        if isinstance(parsed.get("body"), StreamingBody):
            paced.feed(body := parsed["body"].read())
            parsed["body"] = StreamingBody(BytesIO(body), len(body))
        else:
            paced.feed(http.content)
    finally:
        run_sync(paced.close())
    return 0 if again else False if paced.is_final else None


def _after_error(exception: Exception, context: dict[str, Any], **_: Any) -> None:
    """One that ends an attempt unseen by `_after_attempt`, as in signing it."""
    if paced := context.pop("tidegate", None):
        run_sync(paced.fail(exception))


def pace(client: _Client, limiter: LimiterOption = None, **options: Unpack[LlmOptions]) -> _Client:
    """As `llm.pace`, for a client of `bedrock-runtime`. Each endpoint and model has a budget, unless given a `key`."""
    meta: Any = getattr(client, "meta", None)
    if getattr(getattr(meta, "service_model", None), "service_name", None) != "bedrock-runtime":
        raise TypeError(f'expected a boto3.client("bedrock-runtime"), not {type(client).__name__}')
    pacer = vars(client)["_pacer"] = ModelPacer(BLOCKING, limiter, options)

    def before_signing(request: Any, **_: Any) -> None:
        """Of each attempt. A signature would expire in a long wait."""
        paced = pacer.begin(_BotoRequest(request, urlsplit(request.url).hostname, can_replay=True))
        request.context["tidegate"] = paced
        run_sync(paced.acquire())

    meta.events.register_first("request-created.bedrock-runtime", before_signing)
    meta.events.register_first("needs-retry.bedrock-runtime", _after_attempt)
    meta.events.register_first("after-call-error.bedrock-runtime", _after_error)
    return client
