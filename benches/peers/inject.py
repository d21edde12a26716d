"""Makes mitmproxy do what Porthole's gateway does: inject the key, and scrub it from the response."""

from mitmproxy.http import HTTPFlow

KEY = "@KEY@"


def request(flow: HTTPFlow) -> None:
    flow.request.headers["authorization"] = f"Bearer {KEY}"


def response(flow: HTTPFlow) -> None:
    if flow.response and flow.response.content and KEY.encode() in flow.response.content:
        flow.response.content = flow.response.content.replace(KEY.encode(), b"*" * len(KEY))
