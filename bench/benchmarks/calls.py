"""The least HTTP client that can time a call: an SDK would add more than some calls take."""

import asyncio
import json
from typing import Any

from harness.lab.node import API, GATEWAY


class Connection:
    """Kept alive. Open it inside the node's namespace."""

    def __init__(self, streams: tuple[asyncio.StreamReader, asyncio.StreamWriter]) -> None:
        self.reader, self.writer = streams

    @classmethod
    async def to(cls, address: str) -> "Connection":
        host, port = address.split(":")
        return cls(await asyncio.open_connection(host, int(port)))

    async def ask(self, line: str, headers: dict[str, str], body: object = None) -> bytes:
        """Returns the whole body of a reply that is a success."""
        payload = b"" if body is None else json.dumps(body).encode()
        fields = {"Host": "localhost", "Content-Length": len(payload)} | headers
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        self.writer.write(f"{line} HTTP/1.1\r\n{head}\r\n".encode() + payload)
        reply = (await self.reader.readuntil(b"\r\n\r\n")).lower()
        content = b""
        if b"content-length:" in reply:
            length = reply.partition(b"content-length:")[2].split()[0]
            content = await self.reader.readexactly(int(length))
        elif b"chunked" in reply:
            while size := int(await self.reader.readline(), 16):
                content += (await self.reader.readexactly(size + 2))[:-2]
            await self.reader.readline()
        if reply[9:10] not in (b"1", b"2"):
            raise RuntimeError(f"{line}: {(reply + content).decode()}")
        return content


class Caller:
    """What a program on an SDK does, on two kept connections."""

    def __init__(self, key: str, api: Connection, gateway: Connection) -> None:
        self.key, self.api, self.gateway = {"OPEN-SANDBOX-API-KEY": key}, api, gateway

    @classmethod
    async def connect(cls, key: str) -> "Caller":
        return cls(key, await Connection.to(API), await Connection.to(GATEWAY))

    def close(self) -> None:
        self.api.writer.close()
        self.gateway.writer.close()

    async def call(self, line: str, body: object = None) -> Any:
        return json.loads(await self.api.ask(line, self.key, body) or "null")

    async def token(self, sandbox: str) -> dict[str, str]:
        return dict((await self.call(f"GET /sandboxes/{sandbox}/endpoints/44772"))["headers"])

    async def echo(self, sandbox: str, token: dict[str, str]) -> None:
        request = {"command": "echo ready"}
        if b'"ready"' not in await self.gateway.ask(
            f"POST /{sandbox}/44772/command", token, request
        ):
            raise RuntimeError("the command printed nothing")

    async def create_and_run(self, request: dict[str, object]) -> str:
        sandbox = str((await self.call("POST /sandboxes", request))["id"])
        await self.echo(sandbox, await self.token(sandbox))
        return sandbox
