"""The two HTTPS servers of a node: its logs, and the pods' way to the API server."""

import contextlib
import http.client
import http.server
import socket
import ssl
import threading
import time
from urllib.parse import parse_qs, urlparse


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.close_connection = True
        self.server(self)

    do_POST = do_DELETE = do_GET

    def begin(self, status, kind="text/plain"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


def serve(listener, plane, answer):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(plane.certificate, plane.key)

    def one(connection, address):
        with contextlib.suppress(OSError, http.client.HTTPException), connection:
            _Handler(secured := tls.wrap_socket(connection, server_side=True), address, answer)
            secured.close()

    def accept():
        with contextlib.suppress(OSError), listener:
            while True:
                threading.Thread(target=one, args=listener.accept(), daemon=True).start()

    listener.listen(128)
    threading.Thread(target=accept, daemon=True).start()
    return lambda: listener.shutdown(socket.SHUT_RDWR)


def answer_log(request, containers):
    url = urlparse(request.path)
    query = {key: value[0] for key, value in parse_qs(url.query).items()}
    lives = containers(url.path.split("/")[3])
    life, sent = lives[-1 - ("previous" in query and len(lives) > 1)], 0
    request.begin(200)
    while True:
        ended, lines = life.ended.is_set(), life.lines[sent:]
        sent += len(lines)
        since = query.get("sinceTime", "")[:19].encode()
        kept = [
            stamp + b" " + t if "timestamps" in query else t for stamp, t in lines if stamp >= since
        ]
        if kept:
            request.chunk(b"".join(kept))
        if ended or "follow" not in query:
            return request.chunk(b"")
        time.sleep(0.05)


def forward(request, plane, fault):
    """`fault` may give a status to answer with, "lose" the answer, or "cut" it in mid-line."""
    body = request.body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
    what = fault(request)
    if isinstance(what, int):
        request.begin(what)
        return request.chunk(b"")
    tls = ssl.create_default_context(cafile=plane.certificate)
    with contextlib.closing(
        http.client.HTTPSConnection("127.0.0.1", plane.port, context=tls)
    ) as link:
        link.request(request.command, request.path, body, dict(request.headers))
        reply = link.getresponse()
        if what == "lose":
            return
        request.begin(reply.status)
        while data := reply.read1():
            if what == "cut":
                return request.chunk(data[:-5])
            request.chunk(data)
        request.chunk(b"")
