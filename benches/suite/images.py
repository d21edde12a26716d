"""Benchmarks of creating sandboxes from cached OCI images."""

import os
from pathlib import Path

from .environment import Environment
from .installation import Installation
from .results import Figure, Results, milliseconds, timed

LARGE_FILES, FILE_BYTES = 10_000, 102_400


def make_layout(env: Environment) -> Path:
    """Makes the image `small` from the base image's busybox, and `large` with 1 GB of random files more."""
    layout, small, large = (env.folder / name for name in ("layout", "small", "large"))
    for folder in small, large:
        folder.mkdir()
    env.run("debugfs", "-R", f"rdump /bin {small}", env.tools.image / "root.img")
    for number in range(LARGE_FILES):
        (large / str(number)).write_bytes(os.urandom(FILE_BYTES))
    env.run("umoci", "init", "--layout", layout)
    env.run("umoci", "new", "--image", f"{layout}:small")
    env.run("umoci", "insert", "--image", f"{layout}:small", small, "/")
    env.run("umoci", "insert", "--image", f"{layout}:small", "--tag", "large", large, "/data")
    return layout


def creation(env: Environment) -> Results:
    porthole, layout = Installation(env), make_layout(env)
    for name in "small", "large":
        porthole.call("POST", "images", {"name": name, "source": f"oci:{layout}:{name}"})
    os.sync()
    for driver, rounds in ("process", 8 * env.tools.rounds), ("qemu", env.tools.rounds):
        seconds = {"small": list[float](), "large": list[float]()}
        for image in [*seconds] * rounds:
            seconds[image].append(timed(porthole.create, "box", driver=driver, image=image))
            porthole.call("DELETE", "sandboxes/box")
        small, large = map(milliseconds, seconds.values())
        yield Figure(f"creating a `{driver}` sandbox from a cached image of 1 GB", large, "ms")
        yield Figure(f"`{driver}`: from the image of 1 GB ÷ from one of 2 MB", large / small, "×", at_most=1.2)
