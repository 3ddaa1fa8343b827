"""An origin for long and two-way streams. It wants a bearer token, and echoes it carelessly."""

import hashlib
import json
import random
import threading

from harness.mocks.asgi import host, reached

MIB = 1 << 20
BLOCK = random.Random(0).randbytes(MIB)


class Streams:
    def __init__(self, world, name, address, protocols):
        self.name, self.address = name, address
        self.expect("")
        host(world, name, address, self.handle, protocols)

    def expect(self, token):
        """Forgets the previous test."""
        self.authorization = f"Bearer {token}"
        self.versions = []
        """The HTTP version of each request that had the token."""
        self.origin_has_first = threading.Event()
        self.client_has_first = threading.Event()

    async def handle(self, exchange):
        websocket = exchange.scope["type"] == "websocket"
        if exchange.header("authorization") != self.authorization:
            refusal = {"type": "websocket.close"}
            await (exchange.send(refusal) if websocket else exchange.reply(status=401))
            return
        self.versions.append(exchange.scope["http_version"])
        routes = {
            "/upload": self.upload,
            "/download": self.download,
            "/events": self.events,
            "/socket": self.socket,
        }
        await routes[exchange.path](exchange)

    async def upload(self, exchange):
        digest = hashlib.sha256()
        async for chunk in exchange.chunks():
            digest.update(chunk)
            self.origin_has_first.set()
        seen = {
            "sha256": digest.hexdigest(),
            "length": exchange.header("content-length"),
            "authorization": self.authorization,
        }
        await exchange.reply(json.dumps(seen).encode())

    async def download(self, exchange):
        """As many times `BLOCK` as the query says, each followed by the token."""
        count, piece = int(exchange.scope["query_string"]), BLOCK + self.authorization.encode()
        await exchange.start(headers={"content-length": count * len(piece)})
        for _ in range(count):
            await exchange.write(piece)
        await exchange.write(b"", last=True)

    async def events(self, exchange):
        headers = {"content-type": "text/event-stream", "x-echo": self.authorization}
        await exchange.start(headers=headers)
        await exchange.write(f"data: first {self.authorization}\n\n".encode())
        await reached(self.client_has_first)
        await exchange.write(b"data: second\n\n", last=True)

    async def socket(self, exchange):
        """Speaks first, and then answers each message with the token and that message."""
        await exchange.receive()
        echo = self.authorization.encode()
        await exchange.send({"type": "websocket.accept", "headers": [(b"x-echo", echo)]})
        await exchange.send({"type": "websocket.send", "text": "welcome"})
        while (message := await exchange.receive())["type"] == "websocket.receive":
            if message.get("text") is None:
                answer = {"bytes": echo + b" " + message["bytes"]}
            else:
                answer = {"text": f"{self.authorization} {message['text']}"}
            await exchange.send({"type": "websocket.send", **answer})
