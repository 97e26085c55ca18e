"""An HTTP proxy on loopback in front of the S3 server, which goes wrong as a test says."""

import http.client
import re
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# Patterns of requests.
OBJECTS = r"^GET [^?]*$"
LISTINGS = r"^GET .*list-type"


class Exchange(BaseHTTPRequestHandler):
    """One request. A fault is a function that is given it, and answers in the server's place."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        self.close_connection = True  # unless it gets a whole reply
        with suppress(OSError):
            self.server.proxy.fault_for(self)(self)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = serve

    def log_message(self, *_):
        pass

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def forward(self, body=None):
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.proxy.upstream)
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        upstream.request(self.command, self.path, self.body() if body is None else body, headers)
        reply = upstream.getresponse()
        answer = reply.status, dict(reply.getheaders()), reply.read()
        upstream.close()
        return answer

    def reply(self, status, headers, body, sent_bytes=None):
        headers.pop("Transfer-Encoding", None)
        self.send_response_only(status)
        for name, value in (headers | ({} if self.command == "HEAD" else {"Content-Length": len(body)})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body[:sent_bytes])
        self.close_connection = sent_bytes is not None

    def hang(self):
        self.server.proxy.ended.wait()


def sound(exchange):
    exchange.reply(*exchange.forward())


def refusal(status, code):
    def refuse(exchange):
        exchange.body()
        exchange.reply(status, {}, f"<Error><Code>{code}</Code></Error>".encode() if code else b"")

    return refuse


def reset(exchange):
    exchange.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    exchange.connection.close()


def lost_reply(exchange):
    exchange.forward()
    reset(exchange)


def cut_reply(exchange):
    status, headers, body = exchange.forward()
    exchange.reply(status, headers, body, len(body) // 2)


def short_reply(exchange):
    """Its length is true to what it has."""
    status, headers, body = exchange.forward()
    exchange.reply(status, headers, body[: len(body) // 2])


def chunked_reply(tells_size=True):
    """As through a gateway that streams: the reply has no length, and perhaps not the object's size either."""

    def stream(exchange):
        status, headers, body = exchange.forward()
        del headers["Content-Length"]
        if not tells_size and "Content-Range" in headers:
            headers["Content-Range"] = re.sub(r"/\d+", "/*", headers["Content-Range"])
        exchange.send_response_only(status)
        for name, value in (headers | {"Transfer-Encoding": "chunked"}).items():
            exchange.send_header(name, value)
        exchange.end_headers()
        chunks = [body[start : start + 50_000] for start in range(0, len(body), 50_000)]
        exchange.wfile.write(b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""]))
        exchange.close_connection = False

    return stream


def _flipped(data):
    return data and data[:-1] + bytes([data[-1] ^ 1])


def damaged_reply(exchange):
    status, headers, body = exchange.forward()
    exchange.reply(status, headers, _flipped(body))


def damaged_upload(exchange):
    exchange.reply(*exchange.forward(_flipped(exchange.body())))


def stalled_upload(exchange):
    exchange.hang()


def stalled_reply(exchange):
    cut_reply(exchange)
    exchange.hang()


class Proxy:
    def __init__(self, upstream):
        self.upstream, self.ended, self._lock = upstream, threading.Event(), threading.Lock()
        self.endpoint = None
        self.heal()

    def inject(self, fault, pattern="", times=None, when=lambda exchange: True):
        """For requests whose "METHOD path" has `pattern`: the first `times` tries of each, or else all."""
        self._rule, self.hits = (fault, pattern, times, when), []

    def heal(self):
        self.inject(sound)

    def fault_for(self, exchange):
        (fault, pattern, times, when), line = self._rule, f"{exchange.command} {exchange.path}"
        request = line, exchange.headers.get("Range")
        with self._lock:
            if not (re.search(pattern, line) and when(exchange)) or (times and self.hits.count(request) >= times):
                return sound
            self.hits.append(request)
        return fault


@contextmanager
def serve(upstream, tls=None):
    proxy, server = Proxy(upstream), ThreadingHTTPServer(("127.0.0.1", 0), Exchange, bind_and_activate=False)
    server.proxy, server.request_queue_size = proxy, 128
    server.server_bind()
    server.server_activate()
    server.handle_error = lambda *_: None  # connections that a fault has closed
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    proxy.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield proxy
    finally:
        proxy.ended.set()
        server.shutdown()
        server.server_close()
