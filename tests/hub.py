"""A stand-in for Hugging Face's Hub on loopback, which serves folders and notes every request."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

_ROUTE = re.compile(
    r"(?:/api/models|/api/datasets|/datasets)?/([^/]+/[^/]+)(?:/(revision|tree|paths-info|resolve)/([^/]+)/?(.*))?"
)


def use_hub(address, cache, set_value=setattr):
    """Points the client at a hub and a cache. It read the environment when it was imported."""
    from huggingface_hub import constants

    set_value(constants, "ENDPOINT", address)
    set_value(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    set_value(constants, "HF_HUB_CACHE", str(cache))
    set_value(constants, "HF_HUB_OFFLINE", False)
    set_value(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)


def use_hub_for_data(address, cache, set_value=setattr):
    """Points `datasets` there too."""
    from datasets import config

    use_hub(address, cache, set_value)
    set_value(config, "HF_ENDPOINT", address)
    set_value(config, "HF_HUB_OFFLINE", False)
    set_value(config, "HF_DATASETS_CACHE", cache / "datasets")
    set_value(config, "DOWNLOADED_DATASETS_PATH", cache / "downloads")
    set_value(config, "USE_PARQUET_EXPORT", False)  # That is another server's.


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.revisions = {}
        self.down = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, folder, branch="main"):
        """Makes the folder's files the newest revision of the model or data set `name`. Gives the commit."""
        files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.revisions[name, branch] = self.revisions[name, commit] = commit, files
        return commit

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append((self.command, path, self.headers["Range"]))
        if self.server.down:
            return self._answer(503, b"")
        asked = _ROUTE.fullmatch(path)
        if not asked or (asked[1], "main") not in self.server.revisions:
            return self._answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if not (found := self.server.revisions.get((asked[1], asked[3] or "main"))):
            return self._answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        commit, files = found
        if asked[2] == "tree" and asked[4]:  # It has no folders.
            return self._answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        if asked[2] in ("tree", "paths-info"):
            if self.command == "POST":
                wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
                files = {name: data for name, data in files.items() if name in wanted}
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _oid(data)} for name, data in files.items()
            ]
            return self._answer(200, json.dumps(tree).encode())
        if asked[2] != "resolve":
            return self._answer(200, json.dumps({"id": asked[1], "sha": commit}).encode())
        if (data := files.get(asked[4])) is None:
            return self._answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": _oid(data)}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self._answer(206, data[int(part[1]) : int(part[2]) + 1], headers)
        return self._answer(200, data, headers)

    do_HEAD = do_POST = do_GET

    def _answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()
