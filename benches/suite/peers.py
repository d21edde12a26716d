"""Starts the other proxies. Their settings are in benches/peers."""

from pathlib import Path

from .contest import Proxy
from .stage import API_NAME, DOMAIN, LOAD_CORE, PROXY_CORE, Argument, Neighbour, Stage, family

KEY = "sk-bench-4f9a1c7e52d03b68a1f4c9e7"
SETTINGS = Path(__file__).parent.parent / "peers"


def for_previews(stage: Stage) -> dict[str, Proxy]:
    neighbour = stage.neighbour()
    app = f"{neighbour.address}:3000"
    stage.start(stage.rig, "origin", app, core=LOAD_CORE, netns=neighbour.netns)
    stage.until_listening(app)
    nginx, haproxy, caddy, pingora, floor = (f"127.0.0.1:{port}" for port in range(9001, 9006))
    caddyfile = settings(stage, "Caddyfile", port=caddy.split(":")[1], app=app)
    commands: dict[str, tuple[str, list[Argument]]] = {
        "nginx": (nginx, ["nginx", "-e", "stderr", "-c", settings(stage, "nginx.conf", listen=nginx, app=app)]),
        "HAProxy": (haproxy, ["haproxy", "-f", settings(stage, "haproxy.cfg", listen=haproxy, app=app)]),
        "Caddy": (caddy, ["caddy", "run", "--config", caddyfile]),
        "pingora": (pingora, [stage.tools.pingora, pingora, app, "identity.pem"]),
        "floor": (floor, [stage.rig, "relay", floor, app, "identity.pem"]),
    }
    return {name: start(stage, *command, f"app.{DOMAIN}", None) for name, command in commands.items()}


def for_egress(stage: Stage, api: Neighbour) -> dict[str, Proxy]:
    guest = stage.neighbour()
    nginx, haproxy, squid, mitmproxy = (f"{guest.gateway}:{port}" for port in range(9001, 9005))
    shared = {"api": f"{api.address}:443", "api_address": api.address, "api_name": API_NAME, "key": KEY}
    mitmdump: list[Argument] = [stage.tools.mitmdump, "--quiet", "--mode", f"reverse:https://{API_NAME}@{mitmproxy}"]
    mitmdump += ["--certs", "identity.pem", "--set", "ssl_verify_upstream_trusted_ca=root.pem"]
    nginx_conf = settings(stage, "nginx-egress.conf", listen=nginx, **shared)
    commands: dict[str, tuple[str, list[Argument]]] = {
        "nginx": (nginx, ["nginx", "-e", "stderr", "-c", nginx_conf]),
        "HAProxy": (haproxy, ["haproxy", "-f", settings(stage, "haproxy-egress.cfg", listen=haproxy, **shared)]),
        "Squid": (squid, ["squid", "-N", "-f", settings(stage, "squid.conf", listen=squid, **shared)]),
        "mitmproxy": (mitmproxy, [*mitmdump, "--scripts", settings(stage, "inject.py", key=KEY)]),
    }
    return {name: start(stage, *command, API_NAME, guest.netns) for name, command in commands.items()}


def settings(stage: Stage, name: str, **values: str) -> Path:
    text = (SETTINGS / name).read_text()
    for key, value in {"folder": str(stage.folder), **values}.items():
        text = text.replace(f"@{key.upper()}@", value)
    (stage.folder / name).write_text(text)
    return stage.folder / name


def start(stage: Stage, address: str, command: list[Argument], host: str, netns: Path | None) -> Proxy:
    process = stage.start(*command, core=PROXY_CORE)
    stage.until_listening(address)
    return Proxy(address, host, lambda: family(process.pid), netns=netns)
