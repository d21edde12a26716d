"""The first page of a real `next dev` in a VM: after its creation, after a hibernation, and in a fork."""

import re
import time
from pathlib import Path

from .environment import Environment
from .installation import Installation, Preview
from .results import Figure, Results, milliseconds

APP = "cd /app; exec node node_modules/.bin/next dev"
TIMEOUT = 1200
WAKES = 3


def make_image(env: Environment) -> Path:
    """Packs Node.js with its libraries, and the project that `create-next-app` makes, into an image folder."""
    tree, image, apps = env.folder / "tree", env.folder / "next", env.tools.apps
    for folder in tree, image:
        folder.mkdir()
    node = apps / "node/bin/node"
    env.run("debugfs", "-R", f"rdump /bin {tree}", env.tools.image / "root.img")
    libraries = [*re.findall(r"/\S+", env.run("ldd", node)), "/lib/x86_64-linux-gnu/librt.so.1"]
    env.run("cp", "--dereference", "--parents", *libraries, tree)
    env.run("cp", "--dereference", node, tree / "bin")
    env.run("cp", "--recursive", apps / "templates/next", tree / "app")
    env.run("cp", "--archive", apps / "node_modules", tree / "app")
    env.run("mkfs.ext4", "-q", "-d", tree, image / "root.img", "4G")
    for name in "kernel", "modules":
        (image / name).symlink_to(env.tools.image / name)
    return image


def first_page(porthole: Installation, preview: Preview) -> None:
    """Reloads as a browser would, since the edge waits only so long for the port to open."""
    visitor, deadline = porthole.visitor(), time.monotonic() + TIMEOUT
    visitor.socket.settimeout(TIMEOUT)
    while (answer := visitor.fetch(preview.request())).error == "port_closed" and time.monotonic() < deadline:
        pass
    if answer.status != 200 or b"/_next/" not in answer.body:
        raise RuntimeError(f"the response is {answer.status}: {answer.body[:500]!r}")


def first_pages(env: Environment) -> Results:
    porthole = Installation(env)
    shape = {"driver": "qemu", "image": str(make_image(env)), "memory": "2GiB"}
    porthole.create("first", **shape)
    porthole.call("DELETE", "sandboxes/first")

    started = time.perf_counter()
    porthole.create("next", command=["sh", "-ec", APP], **shape)
    preview = porthole.preview("next")
    first_page(porthole, preview)
    yield Figure("`next dev` in a VM, to its first page: from creation", time.perf_counter() - started, "s")

    awake, woken, forked = [], [], []
    for _ in range(WAKES):
        started = time.perf_counter()
        first_page(porthole, preview)
        awake.append(time.perf_counter() - started)

        porthole.set_state("next", "hibernated")
        started = time.perf_counter()
        first_page(porthole, preview)
        woken.append(time.perf_counter() - started)

        started = time.perf_counter()
        porthole.call("POST", "sandboxes/next/forks", {"names": ["child"]})
        first_page(porthole, porthole.preview("child"))
        forked.append(time.perf_counter() - started)
        porthole.call("DELETE", "sandboxes/child")
    for title, seconds in ("from hibernation", woken), ("from the call that forks it", forked), ("awake", awake):
        yield Figure(f"`next dev` in a VM, to its first page: {title}", milliseconds(seconds) / 1000, "s")
