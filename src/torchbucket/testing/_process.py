"""The server's own process: HTTP on a loopback port, and commands from `Server` on a socket."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import os
import resource
import ssl
import sys
from multiprocessing.connection import Connection as Channel
from typing import Any

from torchbucket.testing._connection import Connection
from torchbucket.testing._service import Service


async def _serve(channel: Channel, port: int, certificate: str) -> None:
    loop = asyncio.get_running_loop()
    service = Service()
    tls = None
    if certificate:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(certificate)

    async def obey(name: str, arguments: tuple[object, ...]) -> tuple[object, Exception | None]:
        if name == "listen":
            listener = await loop.create_server(
                lambda: Connection(service), "127.0.0.1", port, ssl=tls, backlog=4096
            )
            return listener.sockets[0].getsockname()[1], None
        try:
            return getattr(service, name)(*arguments), None
        except Exception as error:
            return None, error

    # The channel closes when the parent ends in any way, so no server is left behind.
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            outcome = await obey(*await asyncio.to_thread(channel.recv))
            await asyncio.to_thread(channel.send, outcome)
    os._exit(0)


if __name__ == "__main__":
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (10_240 if most < 0 else most, most))
    run: Any = asyncio.run
    with contextlib.suppress(ImportError):  # only benchmarks need its speed
        run = importlib.import_module("uvloop").run
    run(_serve(Channel(int(sys.argv[1])), int(sys.argv[2]), sys.argv[3]))
