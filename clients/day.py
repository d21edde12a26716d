"""An example of the API: creates a VM and a preview link, then pauses, wakes, forks and deletes the VM.

usage: day.py IMAGE, with PORTHOLE_URL and PORTHOLE_API_KEY set. IMAGE is a folder on Porthole's host.
"""

import os
import ssl
import sys
from contextlib import ExitStack
from io import BytesIO
from typing import TypeVar

import httpx
from porthole_client import AuthenticatedClient
from porthole_client.api.files import read_file, write_file
from porthole_client.api.previews import create_token
from porthole_client.api.sandboxes import create_sandbox, delete_sandbox, fork, get_sandbox, set_state
from porthole_client.api.system import get_root_certificate
from porthole_client.models import Driver, Goal, NewForks, NewSandbox, NewToken, Problem, StateChange
from porthole_client.types import File

# The page differs at each boot, so a second VM that serves the same page must be a fork.
APP = "echo boot $(cat /proc/sys/kernel/random/uuid) >index.html; exec httpd -f -p 3000"

T = TypeVar("T")


def unwrap(response: T | Problem | None) -> T:
    if isinstance(response, Problem):
        sys.exit(f"{response.code}: {response.detail}")
    assert response is not None
    return response


def visit(api: AuthenticatedClient, link: str) -> str:
    """Fetches a link like a browser that trusts Porthole's root. With a public domain, `httpx.get` is enough."""
    trust = ssl.create_default_context()
    trust.load_verify_locations(cadata=unwrap(get_root_certificate.sync(client=api)).pem)
    url = httpx.URL(link)
    # Browsers resolve .localhost to loopback, but many system resolvers do not.
    address = url.copy_with(host="127.0.0.1") if url.host.endswith(".localhost") else url
    with httpx.Client(verify=trust, timeout=120) as visitor:
        page = visitor.get(address, headers={"Host": url.netloc.decode()}, extensions={"sni_hostname": url.host})
    return page.raise_for_status().text.strip()


def main(image: str) -> None:
    api = AuthenticatedClient(os.environ["PORTHOLE_URL"], os.environ["PORTHOLE_API_KEY"])

    def link_to(name: str) -> str:
        return unwrap(create_token.sync(name, client=api, body=NewToken(ports=[3000], ttl="15m"))).link

    def delete(name: str) -> None:
        print("deleted", unwrap(delete_sandbox.sync(name, client=api)).name)

    with api, ExitStack() as cleanup:
        new = NewSandbox(name="day", driver=Driver.QEMU, image=image, command=["sh", "-c", APP])
        sandbox = unwrap(create_sandbox.sync(client=api, body=new))
        cleanup.callback(delete, sandbox.name)
        print(f"created {sandbox.name}: {sandbox.state}")

        written = unwrap(write_file.sync(sandbox.name, client=api, path="notes/today", body=File(BytesIO(b"hello"))))
        contents = unwrap(read_file.sync(sandbox.name, client=api, path="notes/today")).payload.read().decode()
        print(f"its file has {written.size} bytes: {contents}")

        link = link_to(sandbox.name)
        print(f"its link serves: {visit(api, link)}")

        paused = unwrap(set_state.sync(sandbox.name, client=api, body=StateChange(state=Goal.PAUSED)))
        print(f"{paused.state}, wakes: {paused.wakes}")

        visit(api, link)
        woken = unwrap(get_sandbox.sync(sandbox.name, client=api))
        print(f"{woken.state} after a visit, wakes: {woken.wakes}")

        [child] = unwrap(fork.sync(sandbox.name, client=api, body=NewForks(names=["day-fork"]))).sandboxes
        cleanup.callback(delete, child.name)
        print(f"its fork serves: {visit(api, link_to(child.name))}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
