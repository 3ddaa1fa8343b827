"""Both ends of a two-way gRPC call into a sandbox. Each needs a process in its own network.

`python -m harness.mocks.grpc_port PORT` serves. With `NAME CA MESSAGE...` after the port, it calls,
and prints what it was told, as JSON.
"""

import json
import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc


def talk(messages, context):
    context.set_trailing_metadata([("x-last", "word")])
    for message in messages:
        if message == b"fail":
            context.abort(grpc.StatusCode.NOT_FOUND, "as you wish")
        yield message.upper()


def serve(port):
    methods = {"Talk": grpc.stream_stream_rpc_method_handler(talk)}
    handlers = [grpc.method_handlers_generic_handler("Chat", methods)]
    server = grpc.server(ThreadPoolExecutor(), handlers)
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    print("listening", flush=True)
    server.wait_for_termination()


def call(port, name, authority, *messages):
    """Sends each message only after the last one's answer."""
    credentials = grpc.ssl_channel_credentials(Path(authority).read_bytes())
    options = [("grpc.ssl_target_name_override", name), ("grpc.enable_http_proxy", 0)]
    outbox, answers = queue.SimpleQueue(), []
    with grpc.secure_channel(f"ipv4:127.0.0.1:{port}", credentials, options) as channel:
        talk = channel.stream_stream("/Chat/Talk")(iter(outbox.get, None), timeout=30)
        with suppress(grpc.RpcError):
            for message in messages:
                outbox.put(message.encode())
                answers.append(next(talk).decode())
        outbox.put(None)
        status = [talk.code().name, talk.details()]
        print(json.dumps([answers, status, dict(talk.trailing_metadata()).get("x-last")]))


if __name__ == "__main__":
    (serve if len(sys.argv) == 2 else call)(*sys.argv[1:])
