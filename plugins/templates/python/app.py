"""An example plugin: signs each request's method, path and time with a shared key, and refuses DELETE requests."""

import json

import wit_world
from componentize_py_types import Err
from wit_world.imports import crypto, http, injection


class WitWorld(wit_world.WitWorld):
    def check(self) -> None:
        if "key" not in injection.secret_names():
            raise Err('it needs a secret: add key = "<stored secret>" to `secrets`')

    def on_request(self, request: http.Request) -> http.Outcome:
        if request.method() == "DELETE":
            return http.Outcome_Refuse(http.Refusal("this key is not for deleting", None))
        key = injection.secret("key")
        if key is None:
            raise Err("the secret `key` is not set")
        time = injection.now() // 1000
        signature = crypto.hmac_sha256(key.encode(), f"{request.method()} {request.path()} {time}".encode())
        header = json.loads(injection.config()).get("header", "x-signature")
        request.set_header(header, [f"t={time},s={signature.hex()}".encode()])
        return http.Outcome_Forward()
