"""What execd, idle streams and waking cost."""

import asyncio
import os
import resource
import subprocess
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import httpx

from benchmarks.calls import Caller, Connection
from benchmarks.pair import Pair, adding, under
from benchmarks.processes import kibibytes, server
from benchmarks.rig import Rig
from harness.lab.node import GATEWAY, Node

GIB = 1 << 30
SOCKETS = 5000
UPGRADE = {
    "Connection": "upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


SILENT = r"""
import socket
server, held = socket.create_server(("", 8000)), []
while peer := server.accept()[0]:
    peer.recv(4096)
    peer.send(b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")
    held.append(peer)
"""


def execd(rig: Rig, seconds: int) -> Iterator[Pair]:
    sandbox = rig.new_sandbox(rig.node)
    pid = rig.node.pid(sandbox)

    async def through_gateway(caller: Caller) -> float:
        token, times = await caller.token(sandbox), []
        for _ in range(50):
            start = time.monotonic()
            await caller.echo(sandbox, token)
            times.append(time.monotonic() - start)
        return median(times) * 1000

    def directly() -> float:
        times = []
        for _ in range(50):
            start = time.monotonic()
            subprocess.run(
                ["/bin/bash", "-c", "echo ready"], capture_output=True, check=True, env={}
            )
            times.append(time.monotonic() - start)
        return median(times) * 1000

    ours = partial(_as_caller, rig.node, through_gateway)
    yield Pair("A trivial command", "spawning bash", "ms", ours, directly, adding(3, "ms"))
    private = partial(kibibytes, pid, "RssAnon")
    yield Pair("execd's private memory, idle", "", "KiB", private, None, under(1024, "KiB"))

    def growth() -> float:
        with rig.node.namespace.entered(), rig.node.api() as api:
            token = api.get(f"/sandboxes/{sandbox}/endpoints/44772").json()["headers"]
            before = [_reset_peak(process) for process in (pid, server(rig.node))]
            _move_a_gibibyte(
                httpx.Client(
                    base_url=f"http://{GATEWAY}/{sandbox}/44772", headers=token, timeout=600
                )
            )
        return sum(kibibytes(process, "VmHWM") for process in (pid, server(rig.node))) - sum(before)

    work = "Peak growth over 1 GiB up, down and printed"
    yield Pair(work, "", "KiB", growth, None, under(16384, "KiB"), 0)


def idle(rig: Rig, seconds: int) -> Iterator[Pair]:
    node = rig.new_node()
    node.start()
    sandbox = rig.new_sandbox(
        node, entrypoint=["python3", "-c", SILENT], lifecycle={"idlePolicy": {}}
    )

    async def ping(caller: Caller, *, asleep: bool) -> float:
        token = await caller.token(sandbox)
        if asleep:
            await caller.call(f"POST /sandboxes/{sandbox}/pause")
        await asyncio.sleep(0.05)
        start = time.monotonic()
        await caller.gateway.ask(f"GET /{sandbox}/44772/ping", token)
        return (time.monotonic() - start) * 1000

    asleep, awake = (partial(_as_caller, node, partial(ping, asleep=it)) for it in (True, False))
    yield Pair(
        "A request that wakes", "one that need not", "ms", asleep, awake, adding(20, "ms"), seconds
    )

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def hold(_: Caller) -> float:
        """All of the server's memory, since a growth would hide in what it had freed before."""
        held: list[Connection] = []
        while len(held) < SOCKETS:
            held.append(await Connection.to(GATEWAY))
            await held[-1].ask(f"GET /{sandbox}/8000/", UPGRADE)
        whole = kibibytes(server(node), "VmRSS")
        for connection in held:
            connection.writer.close()
        return whole / SOCKETS

    each = partial(_as_caller, node, hold)
    yield Pair(
        f"The server's memory for each of {SOCKETS:,} idle WebSockets",
        "",
        "KiB",
        each,
        None,
        under(64, "KiB"),
        0,
    )


def _move_a_gibibyte(execd: httpx.Client) -> None:
    def upload() -> Iterator[bytes]:
        part = '--x\r\nContent-Disposition: form-data; name="{0}"; filename="{0}"\r\n\r\n'
        yield f'{part.format("metadata")}{{"path": "/tmp/large"}}\r\n{part.format("file")}'.encode()
        yield from [os.urandom(1 << 20)] * (GIB >> 20)
        yield b"\r\n--x--\r\n"

    form = {"Content-Type": "multipart/form-data; boundary=x"}
    execd.post("/files/upload", content=upload(), headers=form).raise_for_status()
    printer = {"command": f"rm /tmp/large; yes $(printf %01023d 0) | head -c {GIB}"}
    for method, path, body in [
        ("GET", "/files/download?path=/tmp/large", None),
        ("POST", "/command", printer),
    ]:
        with execd.stream(method, path, json=body) as reply:
            if sum(map(len, reply.iter_raw())) < GIB:
                raise RuntimeError(f"{path} gave less than was asked for")


def _as_caller(node: Node, work: Callable[[Caller], Awaitable[float]]) -> float:
    async def run() -> float:
        caller = await Caller.connect(node.key)
        figure = await work(caller)
        caller.close()
        return figure

    with node.namespace.entered():
        return asyncio.run(run())


def _reset_peak(pid: int) -> float:
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return kibibytes(pid, "VmHWM")
