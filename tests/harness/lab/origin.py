"""A web server that reports what it was sent. It needs only the standard library, so that it can
run in the world and, as `python3 origin.py PORT`, inside a sandbox."""

import base64
import hashlib
import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class Origin(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if self.headers.get("Upgrade", "").lower() == "websocket":
            self.echo_frames()
        elif url.path == "/events":
            self.send_events(float(query["pause"]))
        elif url.path == "/bytes":
            self.reply(bytes(range(256)) * (int(query["count"]) // 256))
        else:
            self.describe(b"")

    def do_POST(self) -> None:
        if "Content-Length" in self.headers:
            self.describe(self.rfile.read(int(self.headers["Content-Length"])))
            return
        body = bytearray()
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        self.describe(bytes(body))

    def describe(self, body: bytes) -> None:
        seen = {
            "path": self.path,
            "headers": {name.lower(): value for name, value in self.headers.items()},
            "sha256": hashlib.sha256(body).hexdigest(),
            "client": self.client_address[0],
            "server": self.connection.getsockname()[0],
        }
        self.reply(json.dumps(seen).encode())

    def reply(self, body: bytes) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def send_events(self, pause: float) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"data: first\n\n")
        time.sleep(pause)
        self.wfile.write(b"data: second\n\n")

    def echo_frames(self) -> None:
        """Sends back each frame, which must be under 126 bytes."""
        digest = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode())
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest.digest()).decode())
        self.end_headers()
        self.close_connection = True
        while head := self.rfile.read(6):
            length, mask = head[1] & 0x7F, head[2:]
            payload = bytes(byte ^ mask[i % 4] for i, byte in enumerate(self.rfile.read(length)))
            self.wfile.write(bytes([head[0], length]) + payload)
            if head[0] & 0x0F == 8:
                return

    def log_message(self, format: str, *args: object) -> None:
        pass


if __name__ == "__main__":
    ThreadingHTTPServer(("0.0.0.0", int(sys.argv[1])), Origin).serve_forever()
