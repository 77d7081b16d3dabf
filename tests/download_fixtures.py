"""Fixtures and helpers for tests that download from a loopback server."""

import io
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from requests.adapters import HTTPAdapter

from tar_ext.io import download


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requested_paths.append(self.path)
        failure = server.failures.pop(0) if server.failures else None
        if failure == "disconnect":
            return
        if isinstance(failure, int):
            self.send_error(failure)
            return
        if self.path not in server.files:
            self.send_error(404)
            return
        body = server.files[self.path]
        self.send_response(200)
        self.send_header("Content-Type", "text/html" if failure == "html" else "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:-1] if failure == "truncate" else body)

    def log_message(self, *args):
        pass


@contextmanager
def serve_files(ssl_context=None):
    """Yields a server for the bytes in its `files`.

    Each request consumes one entry of its `failures`: a status code, "disconnect", "truncate" or
    "html".
    """
    with HTTPServer(("127.0.0.1", 0), FileHandler) as server:
        scheme = "http"
        if ssl_context is not None:
            server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
            scheme = "https"
        server.url = f"{scheme}://127.0.0.1:{server.server_port}"
        server.files = {}
        server.failures = []
        server.requested_paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server():
    with serve_files() as server:
        yield server


@pytest.fixture(autouse=True)
def restrict_downloads_to_loopback(monkeypatch):
    send = HTTPAdapter.send

    def send_to_loopback(adapter, request, **options):
        assert request.url.startswith(("http://127.0.0.1:", "https://127.0.0.1:")), request.url
        return send(adapter, request, **options | {"proxies": {}})

    monkeypatch.setattr(HTTPAdapter, "send", send_to_loopback)
    monkeypatch.setattr(download, "BACKOFF_SECONDS", 0)


def make_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]
