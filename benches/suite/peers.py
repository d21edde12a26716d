"""Starts the proxies that Porthole is compared with. Their settings are in benches/peers."""

from pathlib import Path

from .comparison import Proxy
from .environment import API_NAME, DOMAIN, LOAD_CORE, PROXY_CORE, Argument, Environment, Neighbour, process_tree

KEY = "sk-bench-4f9a1c7e52d03b68a1f4c9e7"
SAME_HEADERS = "bare hyper, same headers"
SETTINGS = Path(__file__).parent.parent / "peers"


def for_previews(env: Environment, *names: str) -> dict[str, Proxy]:
    """Starts the named proxies, or all."""
    neighbour = env.neighbour()
    app = f"{neighbour.address}:3000"
    env.start(env.rig, "origin", app, core=LOAD_CORE, netns=neighbour.netns)
    env.until_listening(app)
    nginx, haproxy, caddy, pingora, floor, bare, same = (f"127.0.0.1:{port}" for port in range(9001, 9008))
    caddyfile = settings(env, "Caddyfile", port=caddy.split(":")[1], app=app)
    commands: dict[str, tuple[str, list[Argument]]] = {
        "nginx": (nginx, ["nginx", "-e", "stderr", "-c", settings(env, "nginx.conf", listen=nginx, app=app)]),
        "HAProxy": (haproxy, ["haproxy", "-f", settings(env, "haproxy.cfg", listen=haproxy, app=app)]),
        "Caddy": (caddy, ["caddy", "run", "--config", caddyfile]),
        "pingora": (pingora, [env.tools.pingora, pingora, app, "identity.pem"]),
        "bare hyper": (bare, [env.rig, "bare-proxy", bare, app, "identity.pem", "app"]),
        SAME_HEADERS: (same, [env.rig, "bare-proxy", same, app, "identity.pem", "localhost:3000", "--preview-headers"]),
        "floor": (floor, [env.rig, "relay", floor, app, "identity.pem"]),
    }
    return {name: start(env, *commands[name], f"app.{DOMAIN}", None) for name in names or commands}


def for_egress(env: Environment, api: Neighbour, *names: str) -> dict[str, Proxy]:
    guest = env.neighbour()
    nginx, haproxy, squid, mitmproxy, bare = (f"{guest.gateway}:{port}" for port in range(9001, 9006))
    shared = {"api": f"{api.address}:443", "api_address": api.address, "api_name": API_NAME, "key": KEY}
    mitmdump: list[Argument] = [env.tools.mitmdump, "--quiet", "--mode", f"reverse:https://{API_NAME}@{mitmproxy}"]
    mitmdump += ["--certs", "identity.pem", "--set", "ssl_verify_upstream_trusted_ca=root.pem"]
    bare_proxy: list[Argument] = [env.rig, "bare-proxy", bare, shared["api"], "identity.pem", API_NAME]
    nginx_conf = settings(env, "nginx-egress.conf", listen=nginx, **shared)
    commands: dict[str, tuple[str, list[Argument]]] = {
        "nginx": (nginx, ["nginx", "-e", "stderr", "-c", nginx_conf]),
        "HAProxy": (haproxy, ["haproxy", "-f", settings(env, "haproxy-egress.cfg", listen=haproxy, **shared)]),
        "bare hyper": (bare, [*bare_proxy, "--roots=root.pem", f"--key=Bearer {KEY}"]),
        "Squid": (squid, ["squid", "-N", "-f", settings(env, "squid.conf", listen=squid, **shared)]),
        "mitmproxy": (mitmproxy, [*mitmdump, "--scripts", settings(env, "inject.py", key=KEY)]),
    }
    return {name: start(env, *commands[name], API_NAME, guest.netns) for name in names}


def haproxy_in_slot(env: Environment, api: Neighbour, slot: Path, guest: Path) -> Proxy:
    """HAProxy in the gateway's place: behind the firewall of a sandbox's slot, which redirects the guest to it."""
    listen, address = "192.0.0.1:9000", f"{api.address}:443"
    redirect = f"chain divert {{ type nat hook prerouting priority dstnat - 1; tcp dport 443 dnat to {listen}; }}"
    env.run("nft", f"table ip bench {{ {redirect}; }}", netns=slot)
    (name := Path("/run/netns/slot")).symlink_to(slot)
    env.callback(name.unlink)
    env.run("sysctl", "net.ipv4.tcp_congestion_control=reno", netns=slot)
    file = settings(env, "haproxy-egress.cfg", listen=f"{listen} namespace {name.name}", api=address)
    process = env.start("haproxy", "-f", file, core=PROXY_CORE)
    env.until_listening(address, guest)
    return Proxy(address, API_NAME, lambda: process_tree(process.pid), netns=guest)


def settings(env: Environment, name: str, **values: str) -> Path:
    text = (SETTINGS / name).read_text()
    for key, value in {"folder": str(env.folder), **values}.items():
        text = text.replace(f"@{key.upper()}@", value)
    (env.folder / name).write_text(text)
    return env.folder / name


def start(env: Environment, address: str, command: list[Argument], host: str, netns: Path | None) -> Proxy:
    process = env.start(*command, core=PROXY_CORE)
    env.until_listening(address)
    return Proxy(address, host, lambda: process_tree(process.pid), netns=netns)
