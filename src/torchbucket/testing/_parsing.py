"""Reading HTTP/1.1 requests from the bytes of one connection."""

from __future__ import annotations

import ctypes
import mmap
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Generator
from urllib.parse import unquote

from torchbucket.testing._messages import Chunk, Request

_LARGE_BODY_BYTES = 4 << 20
_spare_buffers: defaultdict[int, list[mmap.mmap]] = defaultdict(list)


class Parser:
    """`began_s` is when the latest request's head had arrived."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write, self._unread, self.began_s = write, b"", 0.0
        self._found: list[Request] = []
        self._steps = self._read_requests()
        self._wanted = next(self._steps)

    def feed(self, data: bytes) -> list[Request]:
        """Returns the requests that are now whole. Raises ValueError unless it is HTTP."""
        data, at = self._unread + data, 0
        while at < len(data):
            if isinstance(wanted := self._wanted, memoryview):
                count = min(len(wanted), len(data) - at)
                wanted[:count] = memoryview(data)[at : (at := at + count)]
                self._wanted = wanted[count:] or self._steps.send(b"")
            elif (end := data.find(wanted, at)) >= 0:
                self._wanted, at = self._steps.send(data[at:end]), end + len(wanted)
            elif data[at] == 0x16:
                raise ValueError("a TLS handshake")
            else:
                break
        found, self._found, self._unread = self._found, [], data[at:]
        return found

    def _read_requests(self) -> Generator[bytes | memoryview, bytes, None]:
        """It yields a buffer to have it filled, or an end mark to be sent what comes before it."""
        while True:
            first, *lines = (yield b"\r\n\r\n").decode("latin-1").split("\r\n")
            (method, target, _), self.began_s = first.split(" "), time.monotonic()
            headers = {n.lower(): v.strip() for n, v in (line.split(":", 1) for line in lines)}
            if headers.get("expect", "").lower() == "100-continue":
                self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
            body: Chunk = b""
            if "chunked" in headers.get("transfer-encoding", ""):
                pieces = []
                while size := int((yield b"\r\n").partition(b";")[0], 16):
                    yield (piece := memoryview(bytearray(size + 2)))
                    pieces.append(piece[:size])
                while (yield b"\r\n"):  # trailers
                    pass
                body = b"".join(pieces)
            elif size := int(headers.get("content-length", 0)):
                is_large = size >= _LARGE_BODY_BYTES and method == "PUT"
                yield (body := _recycled_buffer(size) if is_large else memoryview(bytearray(size)))
                body = body if is_large else bytes(body)
            path, _, query = target.partition("?")
            pairs = (pair.partition("=") for pair in query.split("&") if pair)
            values = {unquote(name): unquote(value) for name, _, value in pairs}
            self._found.append(Request(method, unquote(path), values, headers, body, target))


def _recycled_buffer(size: int) -> memoryview:
    """Fresh memory costs more than all else in an upload, and would make us limit benchmarks."""
    capacity = size + -size % (1 << 20)
    spare = _spare_buffers[capacity]
    memory = spare.pop() if spare else mmap.mmap(-1, capacity, flags=mmap.MAP_PRIVATE)
    lease = (ctypes.c_char * capacity).from_buffer(memory)  # lives as long as any view of it
    weakref.finalize(lease, spare.append, memory)
    return memoryview(lease).cast("B")[:size]
