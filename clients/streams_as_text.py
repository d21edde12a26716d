"""Marks the API's NDJSON responses as plain text, since openapi-python-client would parse each as one JSON object."""

import json
import sys

description = json.load(sys.stdin)
for path in description["paths"].values():
    for operation in path.values():
        for response in operation["responses"].values():
            if "application/x-ndjson" in response.get("content", {}):
                response["content"] = {"text/plain": {"schema": {"type": "string"}}}
json.dump(description, sys.stdout)
