"""The gateways' configurations, as the manual has them."""

import time

import httpx
import pytest

from tests.support.gateways import documented
from tests.support.servers import Site, eventually, serving

pytestmark = pytest.mark.server


@pytest.mark.parametrize(("gateway", "while_down"), [("nginx", 200), ("Caddy", 200), ("Traefik", 500), ("Envoy", 200)])
def test_the_documented_gateways(path, gateway, while_down):
    with (
        serving(path) as server,
        Site() as site,
        documented(gateway, server, site, patience="30s") as front,  # Or a slow answer would pass for an outage.
        httpx.Client(base_url=front.url, headers={"Host": "shop.example"}, timeout=30) as client,
    ):
        assert httpx.get(f"{server.url}/readyz", timeout=30).is_success
        eventually(lambda: client.get("/").status_code == 200)
        site.seen.clear()
        lie = {"X-Forwarded-Uri": "/other", "X-Forwarded-Method": "GET", "X-Forwarded-Host": "other.example"}
        began = time.monotonic()
        responses = [client.post("/%6cogin?a=1", content=b"body", headers=lie) for _ in range(3)]
        assert [each.status_code for each in responses] == [200, 200, 429]
        assert 0 <= 7200 - int(responses[2].headers["retry-after"]) <= time.monotonic() - began
        assert client.get("/login").text == "ok"
        if gateway == "nginx":
            assert [each.headers["x-site"] for each in responses] == ["own"] * 3
        assert [body for _, body in site.seen] == [b"body", b"body", b""]
        if gateway in ("nginx", "Envoy"):
            answers = [client.get("/api/a", headers={"X-API-Key": key}) for key in "aab"]
            assert [each.headers["x-ratelimit-remaining"] for each in answers] == ["99", "98", "99"]
        if gateway != "Traefik":
            with documented(gateway, server, site) as hasty:
                eventually(lambda: client.get(hasty.url).status_code == 200)
                with server.frozen():
                    assert client.post(f"{hasty.url}/login", content=b"body").status_code == 200
        server.stop()
        assert client.post("/login", content=b"body").status_code == while_down
