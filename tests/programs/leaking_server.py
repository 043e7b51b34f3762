"""An ASGI and a WSGI application that keep 200 kB of each request. As a script, it serves the second on a socket."""

import signal
import sys
from wsgiref import simple_server

responses = []


def handle_request():
    responses.append(b"x" * (200_000 + len(responses)))  # the line to change


async def application(scope, receive, send):
    if scope["type"] != "http":
        return
    handle_request()
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})


def serve_wsgi(environ, start_response):
    handle_request()
    start_response("200 OK", [])
    return [b""]


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    simple_server.make_server("127.0.0.1", int(sys.argv[1]), serve_wsgi).serve_forever()
