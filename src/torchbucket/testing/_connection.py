"""One HTTP/1.1 connection: pacing, and the faults that happen on the wire."""

from __future__ import annotations

import asyncio
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import cast

from torchbucket.testing._messages import Chunk, Request
from torchbucket.testing._parsing import Parser
from torchbucket.testing._service import Service

_BURST_BYTES = 512 << 10
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}" for status in HTTPStatus}


class Connection(asyncio.Protocol):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._serving = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = Parser(self._transport.write)

    def connection_lost(self, exc: Exception | None) -> None:
        self._become_idle()

    def data_received(self, data: bytes) -> None:
        self._become_idle()
        try:
            requests = self._parser.feed(data)
        except ValueError:
            return self._transport.abort()
        for request in requests:
            self._become_idle()
            self._answer(request)

    def _answer(self, request: Request) -> None:
        self._headers = request.headers
        self._serving = True
        self._service.concurrent += 1
        reply, fault = self._service.answer(request)
        self._fault = fault.kind if fault else None

        size = sum(map(len, reply.body))
        if "Transfer-Encoding" in reply.headers:
            reply.body = [b"%x\r\n" % size, *reply.body, b"\r\n0\r\n\r\n"]
            size = sum(map(len, reply.body))
        else:
            reply.headers["Content-Length"] = str(size)
        status_line = _STATUS_LINES.get(reply.status) or f"HTTP/1.1 {reply.status} Error"
        lines = [status_line, *map(": ".join, reply.headers.items())]
        head = ("\r\n".join(lines) + "\r\n\r\n").encode("latin-1")
        if request.method == "HEAD":
            size = 0
        elif self._fault in ("cut", "stall"):
            size //= 2
        self._bursts = _bursts(head, reply.body, size)

        behaviour = self._service.behaviour
        self._s_per_byte = 1 / behaviour.bytes_per_s if behaviour.bytes_per_s else 0.0
        uploaded_at = self._parser.began_s + len(request.body) * self._s_per_byte
        self._due = max(time.monotonic(), uploaded_at) + behaviour.latency_s
        if fault and fault.kind == "late":
            self._due += fault.delay_s
        self._send(())

    def _send(self, burst: Sequence[Chunk]) -> None:
        """Send a burst whose time has come, and those after it until one has to wait."""
        if self._fault in ("reset", "lost_reply"):
            no_linger = struct.pack("ii", 1, 0)
            wire = self._transport.get_extra_info("socket")
            wire.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            self._transport.abort()
            return
        if self._transport.is_closing():
            return
        self._transport.writelines(burst)
        for burst in self._bursts:
            self._due += sum(map(len, burst)) * self._s_per_byte
            wait_s = self._due - time.monotonic()
            if wait_s > 0:
                self._timer = self._loop.call_later(wait_s, self._send, burst)
                return
            if self._transport.is_closing():
                return
            self._transport.writelines(burst)
        if self._fault == "cut":
            self._transport.close()
        elif self._fault != "stall":
            self._become_idle()
            if self._headers.get("connection", "").lower() == "close":
                self._transport.close()
            elif (idle_s := self._service.behaviour.idle_timeout_s) is not None:
                self._timer = self._loop.call_later(idle_s, self._transport.close)

    def _become_idle(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._serving:
            self._serving = False
            self._service.concurrent -= 1


def _bursts(head: bytes, body: Sequence[Chunk], size: int) -> Iterator[list[Chunk]]:
    """Cut the head and the first `size` bytes of the body into pieces to be paced."""
    burst: list[Chunk] = [head]
    room = _BURST_BYTES
    for chunk in body:
        view = memoryview(chunk)[:size]
        size -= len(view)
        while len(view) > room:
            yield [*burst, view[:room]]
            burst, view, room = [], view[room:], _BURST_BYTES
        burst.append(view)
        room -= len(view)
    yield burst
