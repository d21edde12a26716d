"""Rewrites the API's description for openapi-python-client, which would read a stream of lines as one object."""

import json
import sys

description = json.load(sys.stdin)
for path in description["paths"].values():
    for operation in path.values():
        for response in operation["responses"].values():
            if "application/x-ndjson" in response.get("content", {}):
                response["content"] = {"text/plain": {"schema": {"type": "string"}}}
json.dump(description, sys.stdout)
