"""uvicorn's HTTP, for requests that repeat what any client has sent to a gateway."""

import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_LARGEST_HEAD = 131_072
_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
_FORWARD_AUTH = (b"/auth", b"/auth/nginx")
_RARE_METHOD = re.compile(rb"(?!GET |HEAD |POST )[A-Za-z-]{1,100}(?= /auth/envoy)")


class GatewayProtocol(HttpToolsProtocol):
    _room: int | None = _LARGEST_HEAD  # What is left for the request's line and headers. None within a body.
    _method = ""  # If the parser, which knows only some, has been shown another.

    def data_received(self, data: bytes) -> None:
        if (room := self._room) is not None:
            if len(data) > room and b"\r\n\r\n" not in data[:room]:
                self.transport.write(_TOO_LARGE)
                return self.transport.close()
            self._room = room - len(data)
            if room == _LARGEST_HEAD and (method := _RARE_METHOD.match(data)):
                self._method, data = method[0].decode(), b"POST" + data[method.end() :]
        super().data_received(data)

    def on_headers_complete(self) -> None:
        self._room = None
        if self.url in _FORWARD_AUTH and self._pass_at_once():
            return
        super().on_headers_complete()
        self.scope["method"] = self._method or self.scope["method"]
        self._method = ""

    def _pass_at_once(self) -> bool:
        """Admits a plain request with no task and no ASGI messages, which would cost more than the decision.

        The connection's last response must have been sent, since that is how uvicorn knows to drop any body.
        """
        is_idle = self.cycle and self.cycle.response_complete and not self.flow.write_paused
        if not is_idle or not self.parser.should_keep_alive():
            return False
        if (headers := self.app.pass_at_once(self.scope)) is None:
            return False
        lines = map(b": ".join, self.server_state.default_headers + headers)
        # The replies of one turn of the loop go out together, so that the gateway is woken once for them all.
        self.loop.call_soon(self._grant, b"\r\n".join(lines))
        self.on_response_complete()
        return True

    def _grant(self, headers: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(b"HTTP/1.1 200 OK\r\n%b\r\ncontent-length: 0\r\n\r\n" % headers)

    def on_message_complete(self) -> None:
        self._room = _LARGEST_HEAD
        super().on_message_complete()

    def _unsupported_upgrade_warning(self) -> None:
        """A WebSocket's handshake is decided like any request."""
