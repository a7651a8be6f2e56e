"""Connections: TLS, proxies, forks, threads, pauses, descriptors and Ctrl-C."""

import signal
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

import torchbucket as tb
from support import (
    MIB,
    config_for,
    logged,
    random_bytes,
    read,
    run_python,
    script,
    started,
    wait_until,
    write,
)
from torchbucket.testing import Fault

DATA = random_bytes(24 * MIB)


def test_tls_is_verified(tls_server, certificates, monkeypatch):
    tls_server.put({"k": b"data"})
    with pytest.raises(tb.StoreError, match=r"certificate.*ca_file"):
        read("s3://bucket/k", config_for(tls_server))
    other_name = f"https://localhost:{tls_server.port}"
    with pytest.raises(tb.StoreError, match="certificate"):
        read("s3://bucket/k", config_for(tls_server, endpoint=other_name, ca_file=certificates[0]))
    assert read("s3://bucket/k", config_for(tls_server, ca_file=certificates[0])) == b"data"
    assert read("s3://bucket/k", config_for(tls_server, verify_tls=False)) == b"data"
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificates[0]))
    assert read("s3://bucket/k", config_for(tls_server)) == b"data"


def test_proxy(tls_server, certificates):
    tunnels = []

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            tunnels.append(self.request.recv(4096).split()[1].decode())
            with socket.create_connection(("127.0.0.1", tls_server.port)) as upstream:
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(target=pump, args=(upstream, self.request), daemon=True).start()
                pump(self.request, upstream)

    def pump(source, target):
        while data := source.recv(1 << 16):
            target.sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{proxy.server_address[1]}"
        config = config_for(tls_server, ca_file=certificates[0], proxy=address)
        write("bos://bucket/k", b"data", config)
        assert read("bos://bucket/k", config) == b"data"
        proxy.shutdown()
    assert set(tunnels) == {urlsplit(tls_server.endpoint).netloc}


def test_fork_during_a_tls_transfer(tls_server, certificates):
    tls_server.put({"k": DATA})
    tls_server.configure(bytes_per_s=4e6)
    source = """
        import os, random, sys, torchbucket as tb
        data = random.Random(0).randbytes(24 << 20)
        file = tb.open("s3://bucket/k")
        upload = tb.open("s3://bucket/copy", "wb")
        upload.write(data[: 9 << 20])
        first = file.read(2 << 20)  # more is on its way
        child = os.fork()
        assert first + file.read() == data
        if not child:
            sys.exit()  # by the way that collects everything and runs exit handlers
        assert os.waitpid(child, 0)[1] == 0
        upload.close()
        file.seek(0)
        assert file.read(100) == data[:100]
        print(tb.counters().retries)
    """
    output = run_python(["-Wignore", *script(source)], tls_server, AWS_CA_BUNDLE=certificates[0])
    assert output == "0\n"
    assert tls_server.get("copy") == DATA[: 9 * MIB]


@pytest.mark.parametrize("idle_timeout_s", [None, 0.2])
def test_pause_longer_than_every_timeout(server, idle_timeout_s):
    server.put({"k": DATA})
    server.configure(bytes_per_s=20e6, idle_timeout_s=idle_timeout_s)
    config = config_for(server, stall_timeout_s=2, max_attempts=3 if idle_timeout_s else 1)
    with tb.open("bos://bucket/k", config=config) as file:
        first = file.read(2 * MIB)
        time.sleep(3)
        assert first + file.read() == DATA


@pytest.mark.parametrize(
    "preparation",
    [
        "limit(4096); held = [open(os.devnull) for _ in range(1100)]",
        "limit(40)",
    ],
    ids=["over 1024 open", "few allowed"],
)
def test_descriptors(server, preparation):
    server.put({"k": b"data"})
    server.configure(latency_s=0.02)
    source = f"""
        import os, resource, torchbucket as tb
        from torchbucket.storage import Future, connect, run_all
        def limit(soft):
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        {preparation}
        store, key = connect("bos://bucket/k")
        found = [data for _, data in run_all(Future(store.get, key, 4) for _ in range(400))]
        open(os.devnull).close()
        print(found == [b"data"] * 400, tb.counters().retries)
    """
    assert run_python(script(source), server) == "True 0\n"


@pytest.mark.parametrize(
    ("fault", "action"),
    [
        (Fault("stall", "get"), "tb.open('bos://bucket/k').read()"),
        (Fault("error", "get", times=None), "tb.open('bos://bucket/k').read()"),
        (Fault("late", "put_part", delay_s=600), "write()"),
    ],
    ids=["stalled read", "backoff", "upload"],
)
def test_ctrl_c_ends_a_wait_and_the_library_goes_on(server, fault, action):
    server.put({"k": b"old data"})
    server.inject(fault)
    source = f"""
        import signal, torchbucket as tb
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def write():
            with tb.open("bos://bucket/k", "wb") as file:
                file.write(bytes(20 << 20))
        try:
            {action}
        except KeyboardInterrupt:
            print("interrupted", tb.open("bos://bucket/k").size)
    """
    with started(script(source), server) as process:
        wait_until(lambda: logged(server, fault.operation))
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=20)[0] == "interrupted 8\n"
    assert server.uploads() == []


def test_reader_survives_interrupts_at_any_moment(server):
    server.put({"k": DATA})
    source = """
        import random, signal, torchbucket as tb
        data, choose, interrupts = random.Random(0).randbytes(24 << 20), random.Random(1), 0
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        file = tb.open("bos://bucket/k")
        for _ in range(200):
            at = file.seek(choose.randrange(20 << 20))
            try:
                signal.setitimer(signal.ITIMER_REAL, choose.uniform(0.0001, 0.003))
                file.read(4 << 20)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
            file.seek(at)
            assert file.read(2 << 20) == data[at : at + (2 << 20)]
        assert interrupts
    """
    run_python(script(source), server)


def test_unclosed_writer_is_aborted_at_exit(server):
    source = "import torchbucket as tb; f = tb.open('s3://bucket/k', 'wb'); f.write(bytes(9 << 20))"
    output = run_python(script(source), server)
    assert output == "torchbucket: s3://bucket/k is not written, since it was never closed\n"
    assert len(logged(server, "create_upload")) == 1
    assert (server.keys(), server.uploads()) == ([], [])


def test_threads_and_a_reader_that_changes_hands(server, config):
    server.put({"k": DATA})
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: read("s3://bucket/k", config) == DATA, range(8))) == {True}
    with tb.open("s3://bucket/k", config=config) as file:
        pieces = []
        for _ in range(8):
            with ThreadPoolExecutor(1) as pool:
                pieces.append(pool.submit(file.read, 3 * MIB).result())
    assert b"".join(pieces) == DATA


def test_reader_is_parallel_and_bounded(server):
    server.put({"k": DATA})
    server.configure(latency_s=0.05)
    with tb.open("s3://bucket/k", config=config_for(server, memory_budget_mib=8)) as file:
        file.read(8)
        assert len(logged(server, "get")) == 1
        while file.tell() < 8 * MIB:
            file.read(100_000)
    requests = logged(server, "get")
    assert max(request.concurrent for request in requests) > 1
    farthest = max(int(request.headers["range"].rpartition("-")[2]) for request in requests)
    assert 9 * MIB < farthest < 13 * MIB


def test_writer_is_parallel_and_bounded(server):
    server.configure(latency_s=0.3)
    write("s3://bucket/k", DATA * 2, config_for(server, memory_budget_mib=30, part_size_mib=5))
    assert 1 < max(request.concurrent for request in logged(server, "put_part")) <= 3
