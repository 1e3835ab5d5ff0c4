"""Gateways on loopback, each with a configuration of the test's."""

import json
import re

import yaml

from tests.support import ROOT
from tests.support.servers import Nginx, Program, free_port


def configured(command, name, text):
    """With that text in a file of that name, and PORT for the port to listen on."""
    server = Program(*command.split())
    server.environment |= dict.fromkeys(["XDG_CONFIG_HOME", "XDG_DATA_HOME"], str(server.folder))
    (server.folder / name).write_text(re.sub(r"\bPORT\b", str(server.port), text))
    return server


def envoy_extension(name, **fields):
    return {"name": name, "typed_config": {"@type": f"type.googleapis.com/envoy.extensions.{name}", **fields}}


def envoy_for(ports, *filters, **settings):
    """`ports` are those of its clusters. All requests go to the one called "app"."""

    def address(port):
        return {"address": {"socket_address": {"address": "127.0.0.1", "port_value": port}}}

    def cluster(name):
        endpoints = [{"lb_endpoints": [{"endpoint": address(ports[name])}]}]
        return {"name": name, "load_assignment": {"cluster_name": name, "endpoints": endpoints}}

    route = {"match": {"prefix": "/"}, "route": {"cluster": "app"}}
    manager = envoy_extension(
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="app",
        use_remote_address=True,
        route_config={"virtual_hosts": [{"name": "app", "domains": ["*"], "routes": [route]}]},
        http_filters=[*filters, envoy_extension("filters.http.router.v3.Router")],
        **settings,
    )
    listener = address("PORT") | {"filter_chains": [{"filters": [manager]}]}
    text = json.dumps({"static_resources": {"listeners": [listener], "clusters": list(map(cluster, ports))}})
    flags = "--concurrency 1 --disable-hot-restart --file-flush-interval-msec 20"
    return configured(f"envoy -c envoy.json {flags}", "envoy.json", text)


def documented(heading, server, site, patience="1s"):
    config = re.search(rf"## {heading}.*?```\w+\n(.*?)```", (ROOT / "docs/server.md").read_text(), re.DOTALL)[1]
    ports = {"8080": server.port, "8081": free_port(), "8000": site.server_port}
    config = re.sub(r"(?<=:)(8080|8081|8000)", lambda port: str(ports[port[1]]), config)
    config = re.sub(r"(timeout:?) 1s", rf"\1 {patience}", config)
    if heading == "nginx":
        return Nginx(config.replace("listen 80", "add_header X-Site own always; listen PORT"))
    if heading == "Caddy":
        config = "{\nadmin off\nauto_https off\n}\n" + config.replace(":80 {", ":PORT {\nbind 127.0.0.1")
        return configured("caddy run --config Caddyfile", "Caddyfile", config)
    if heading == "Traefik":
        flags = "--entrypoints.web.address=127.0.0.1:PORT --global.checknewversion=false"
        return configured(f"traefik {flags} --providers.file.filename=routes.yaml", "routes.yaml", config)
    return envoy_for({"app": site.server_port, "tidegate": server.port}, yaml.safe_load(config))
