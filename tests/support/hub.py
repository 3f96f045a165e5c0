"""A Hub on loopback. Every repository has one checkpoint's files, in each of two commits."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from huggingface_hub import constants

MODEL, OLD, NEW = "team/model", "a" * 40, "b" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, self.path.partition("?")[0].strip("/").split("/")
        commit = next((each for each in parts if each in (OLD, NEW)), hub.main)
        hub.num_refusals += hub.status != 200
        if "resolve" in parts:
            body = hub.files["/".join(parts[4:])]
        elif "tree" in parts:
            files = hub.files.items()
            body = json.dumps([{"type": "file", "path": name, "size": len(each), "oid": name} for name, each in files])
        else:
            body = json.dumps({"id": "/".join(parts[2:4]), "sha": commit})
        body = body if isinstance(body, bytes) else body.encode()
        self.send_response(hub.status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def use_hub(hub, monkeypatch):
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}.items():
        monkeypatch.setattr(constants, name, value)


@contextmanager
def mock_hub(checkpoint, status=200):
    """Set its `status` for an outage, and its `main` for a push."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.files = {path.name: path.read_bytes() for path in Path(checkpoint).iterdir()}
        hub.url, hub.main, hub.status, hub.num_refusals = f"http://127.0.0.1:{hub.server_port}", OLD, status, 0
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
