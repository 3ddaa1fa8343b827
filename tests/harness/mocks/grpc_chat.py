"""Both ends of a two-way gRPC call, whose messages are plain bytes.

gRPC connects from threads of its own, so the client needs a whole process in a sandbox's network:
`python -m harness.mocks.grpc_chat BUNDLE MESSAGE...` prints what it was told, as JSON.
"""

import json
import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc

from harness.mocks.asgi import PATIENCE, claim

NAME, ADDRESS = "grpc.sites.example", "203.0.113.112"


@contextmanager
def serving(world):
    """Yields a list of the Authorization values that calls have had."""
    seen = []

    def talk(messages, context):
        values = [value for key, value in context.invocation_metadata() if key == "authorization"]
        seen.extend(values)
        echo = ", ".join(values)
        context.send_initial_metadata([("x-echo", echo)])
        context.set_trailing_metadata([("x-last-echo", echo)])
        for message in messages:
            if message == b"fail":
                context.abort(grpc.StatusCode.PERMISSION_DENIED, f"not with {echo}")
            yield echo.encode() + b" " + message

    claim(world, NAME, ADDRESS)
    pem = world.key_and_chain.read_bytes()
    methods = {"Talk": grpc.stream_stream_rpc_method_handler(talk)}
    with world.namespace.entered():
        handlers = [grpc.method_handlers_generic_handler("Chat", methods)]
        server = grpc.server(ThreadPoolExecutor(), handlers)
        server.add_secure_port(f"{ADDRESS}:443", grpc.ssl_server_credentials([(pem, pem)]))
        server.start()
    yield seen
    server.stop(None).wait()


def converse(bundle, messages):
    """Sends nothing until it has the headers, and each message only after the last one's answer."""
    credentials = grpc.ssl_channel_credentials(Path(bundle).read_bytes())
    options = [("grpc.ssl_target_name_override", NAME), ("grpc.enable_http_proxy", 0)]
    outbox, answers = queue.SimpleQueue(), []
    with grpc.secure_channel(f"ipv4:{ADDRESS}:443", credentials, options) as channel:
        call = channel.stream_stream("/Chat/Talk")(iter(outbox.get, None), timeout=PATIENCE)
        headers = dict(call.initial_metadata())
        with suppress(grpc.RpcError):
            for message in messages:
                outbox.put(message.encode())
                answers.append(next(call).decode())
        outbox.put(None)
        return {
            "headers": headers,
            "answers": answers,
            "status": [call.code().name, call.details()],
            "trailers": dict(call.trailing_metadata()),
        }


if __name__ == "__main__":
    print(json.dumps(converse(sys.argv[1], sys.argv[2:])))
