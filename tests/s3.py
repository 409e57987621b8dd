"""SeaweedFS, a real S3 server, on loopback, and a proxy in front of it that counts and fails requests."""

import contextlib
import http.client
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import s3fs

from tests.harness import free_port, wait_until
from tests.programs import need


class S3:
    """The gateway is a process of its own, so that it can go away and come back."""

    def __init__(self, folder, volume_megabytes=64):
        self.folder = folder
        self.ports = {name: (free_port(), free_port()) for name in ("master", "volume", "filer", "s3")}
        url = f"http://127.0.0.1:{self.ports['s3'][0]}"
        self.environ = {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
        self.fs = s3fs.S3FileSystem(endpoint_url=url, key="test", secret="test", use_listings_cache=False)
        identity = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = [f"-dir={folder}", "-ip=127.0.0.1", "-master.telemetry=false"]
        options += [f"-master.volumeSizeLimitMB={volume_megabytes}"]
        options += ["-filer", "-volume.max=100", f"-filer.localSocket={folder}/filer.sock"]
        for name in ("master", "volume", "filer"):
            options += [f"-{name}.port={self.ports[name][0]}", f"-{name}.port.grpc={self.ports[name][1]}"]
        self.server = self._weed("server", *options)
        self.gateway = None

    def _weed(self, *arguments):
        with open(self.folder / "weed.log", "a") as log:
            return subprocess.Popen(
                [need("weed"), *arguments, "-ip.bind=127.0.0.1"], cwd=self.folder, stdout=log, stderr=log
            )

    def up(self):
        if self.gateway is None:
            self.gateway = self._weed(
                "s3",
                "-filer=127.0.0.1:{}.{}".format(*self.ports["filer"]),
                *(f"-port={self.ports['s3'][0]}", f"-port.grpc={self.ports['s3'][1]}", "-port.iceberg=0"),
                *(f"-config={self.folder}/s3.json", f"-localSocket={self.folder}/s3.sock"),
            )
        wait_until(self._writable, lambda: (self.folder / "weed.log").read_text()[-2000:])

    def _writable(self):
        try:
            self.fs.makedirs("bucket", exist_ok=True)
            self.fs.pipe_file("bucket/probe", b"x" * 9999)
        except Exception:
            return False
        return True

    def down(self):
        if self.gateway:
            self.gateway.kill()
            self.gateway.wait()
        self.gateway = None

    def names(self, folder):
        return sorted(path.rsplit("/", 1)[1] for path in self.fs.ls(f"bucket/{folder}"))

    def close(self):
        self.down()
        self.server.kill()
        self.server.wait()


class Request(NamedTuple):
    method: str
    path: str
    sent: int
    fetched: int
    copies: bool


class Proxy(ThreadingHTTPServer):
    """`trouble` gets a request's method and path. It may give a status to answer with, `cut` to end the reply half
    way, or `lose` to pass the request on and close the connection with no reply.
    """

    request_queue_size = 64

    def __init__(self, s3):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.behind = s3.ports["s3"][0]
        self.environ = s3.environ | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}"}
        self.requests = []
        self.trouble = lambda method, path: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def once(self, trouble, method, part_of_path):
        """Gives a list that is empty once the trouble has struck."""
        left = [trouble]
        self.trouble = lambda verb, path: left.pop() if left and verb == method and part_of_path in path else None
        return left

    def close(self):
        self.shutdown()
        self.server_close()


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if isinstance(trouble := self.server.trouble(self.command, self.path), int):
            code = "SlowDown" if trouble == 503 else "InternalError"
            data = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            status, headers = trouble, [("Content-Length", len(data))]
        else:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.behind)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                reply = connection.getresponse()
                status, headers, data = reply.status, reply.getheaders(), reply.read()
            if reply.chunked:
                headers = [*(each for each in headers if each[0] != "Transfer-Encoding"), ("Content-Length", len(data))]
        copies = "x-amz-copy-source" in self.headers
        self.server.requests.append(Request(self.command, self.path, len(body), len(data), copies))
        self.close_connection = trouble in ("cut", "lose")
        if trouble != "lose":
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(data[: len(data) // 2] if trouble == "cut" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
