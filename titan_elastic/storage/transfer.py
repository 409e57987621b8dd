"""Moves a large file in equal parts, several at a time, with a bound on the memory that they take."""

import contextlib
import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from titan_elastic.job.background import in_background

PART_BYTES = 16 << 20
PARTS_AT_ONCE = 8
MOST_PARTS = 10_000  # S3's limit for one object.
Span = tuple[int, int]
"""The offsets at which some bytes of a file start and end."""


def download(read: Callable[[int, int], bytes], spans: Iterable[Span]) -> Iterator[tuple[int, Future[bytes]]]:
    """Gives the parts in order, with their offsets. Each has a thread of its own, so the caller may give up on it."""
    ahead: deque[tuple[int, Future[bytes]]] = deque()
    for first, end in spans:
        for start in range(first, end, PART_BYTES):
            ahead.append((start, in_background(partial(read, start, min(start + PART_BYTES, end)), "download")))
            if len(ahead) == PARTS_AT_ONCE:
                yield ahead.popleft()
    while ahead:
        yield ahead.popleft()


class Upload(io.RawIOBase):
    """Writes one S3 object. s3fs's own file sends one part at a time, and of unequal sizes, which R2 refuses."""

    def __init__(self, s3: Any, path: str, part_bytes: int) -> None:
        self._s3 = s3
        self._path = path
        self._address = dict(zip(("Bucket", "Key"), path.split("/", 1), strict=True))
        self._part_bytes = part_bytes
        self._buffer = io.BytesIO()
        self._size = 0
        self._parts: list[Future[Any]] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        left = memoryview(data).cast("B")
        self._size += (size := len(left))
        while left:
            if self._buffer.tell() == self._part_bytes:
                self._send_part()
            left = left[self._buffer.write(left[: self._part_bytes - self._buffer.tell()]) :]
        return size

    def finish(self) -> None:
        if not self._parts:
            self._call("put_object", Body=self._buffer.getvalue())
            return
        self._send_part()
        parts = [{"PartNumber": number, "ETag": sent.result()["ETag"]} for number, sent in enumerate(self._parts, 1)]
        try:
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except FileNotFoundError:  # The upload is gone for a second try if only the first reply was lost.
            if self._s3.size(self._path) != self._size:
                raise

    def abort(self) -> None:
        if "UploadId" in self._address:
            wait(self._parts)
            with contextlib.suppress(Exception):  # The bucket's rule for incomplete uploads does the rest.
                self._call("abort_multipart_upload")

    def _send_part(self) -> None:
        if not self._parts:
            self._address["UploadId"] = self._call("create_multipart_upload")["UploadId"]
        elif len(self._parts) >= PARTS_AT_ONCE:
            self._parts[-PARTS_AT_ONCE].result()
        send = partial(self._call, "upload_part", PartNumber=len(self._parts) + 1, Body=self._buffer.getvalue())
        self._parts.append(in_background(send, "upload"))
        self._buffer = io.BytesIO()

    def _call(self, operation: str, **arguments: Any) -> Any:
        return self._s3.call_s3(operation, **self._address, **arguments)
