"""The lab's origin, as a site for browsers. It runs in a sandbox, beside `origin.py`.

`/reply?status=&body=&Any-Header=` answers as it is told. Every request's head goes to /tmp/seen.
"""

import sys
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from origin import Origin


class Site(Origin):
    def do_GET(self):
        with open("/tmp/seen", "a") as seen:
            seen.write(f"{self.requestline}\n{self.headers}")
        url = urlsplit(self.path)
        if url.path != "/reply":
            return super().do_GET()
        wishes = dict(parse_qsl(url.query))
        body = wishes.pop("body", "<title>Site</title>").encode()
        self.send_response(int(wishes.pop("status", 200)))
        for name, value in {"Content-Type": "text/html", **wishes}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body)


ThreadingHTTPServer(("0.0.0.0", int(sys.argv[1])), Site).serve_forever()
