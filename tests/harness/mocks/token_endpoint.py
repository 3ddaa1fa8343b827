"""An OAuth2 token endpoint with the client credentials grant of RFC 6749, section 4.4."""

import base64
import json
from urllib.parse import parse_qsl, unquote_plus

from harness.mocks.recorder import Recorder


class TokenEndpoint(Recorder):
    """Issues `access-token-1`, `access-token-2` and so on, each good for `lifetime` seconds."""

    def __init__(self, world, client_id, client_secret):
        super().__init__(world, "tokens")
        self.client, self.lifetime, self.issued = (client_id, client_secret), 3600, []
        self.routes["/token"] = self._grant

    def _grant(self, exchange):
        form = dict(parse_qsl(self.last.body.decode()))
        client = form.get("client_id"), form.get("client_secret")
        if basic := self.last.authorization.removeprefix("Basic "):
            client = tuple(map(unquote_plus, base64.b64decode(basic).decode().split(":", 1)))

        if (exchange.command, form.get("grant_type")) != ("POST", "client_credentials"):
            status, reply = 400, {"error": "unsupported_grant_type"}
        elif client != self.client:
            # Careless on purpose: whoever passes this reply on gives the secret away.
            status, reply = 401, {"error": "invalid_client", "error_description": client[1]}
        else:
            self.issued.append(token := f"access-token-{len(self.issued) + 1}")
            status = 200
            reply = {"access_token": token, "token_type": "Bearer", "expires_in": self.lifetime}
        exchange.answer(json.dumps(reply).encode(), {"Content-Type": "application/json"}, status)
