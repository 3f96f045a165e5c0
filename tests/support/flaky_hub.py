"""A Hub on loopback that holds one model, and has outages."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MODEL = "team/model"
_COMMIT = "c0" * 20


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        self.server.num_refusals += self.server.is_down
        if self.server.is_down or MODEL not in path:
            return self._reply(503 if self.server.is_down else 404, b"{}")
        if "/resolve/" in path:
            return self._reply(200, files[path.rpartition("/")[2]])
        listing = [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in files.items()
        ]
        description = {"id": MODEL, "sha": _COMMIT, "siblings": [{"rfilename": name} for name in files]}
        self._reply(200, json.dumps(listing if "/tree/" in path else description).encode())

    do_HEAD = do_GET

    def _reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("X-Repo-Commit", _COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def flaky_hub(checkpoint):
    """It starts in an outage."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.files, hub.is_down = {path.name: path.read_bytes() for path in Path(checkpoint).iterdir()}, True
        hub.url, hub.num_refusals = f"http://127.0.0.1:{hub.server_port}", 0
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
