"""A loopback OTLP/HTTP receiver that discards what it is sent, in a process of its own."""

import multiprocessing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FORK = multiprocessing.get_context("fork")


class _Discard(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *args: object) -> None:
        pass


def start_collector() -> str:
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Discard)
    FORK.Process(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"
