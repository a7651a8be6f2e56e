"""The commands, run as a user runs them."""

import contextlib
import re
import shlex
import socket
import socketserver
import threading
from pathlib import Path

import pytest

import torchbucket as tb
from samples import png, shaded_images
from support import config_for, make_tree, run_python, started, tree_of, wait_until
from torchbucket.cli._demo import run_demo
from torchbucket.recipes.vision._idx import read_idx_pair
from torchbucket.storage import Future, connect, run_all
from torchbucket.testing import Fault

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
CONFIG = """
output = "{scheme}://bucket/run"
{settings}
[tasks.images]
recipe = "image-classification"
train = "{scheme}://bucket/train"
valid = "{scheme}://bucket/test"
"""


def train_command(folder, scheme, settings):
    (folder / "config.toml").write_text(CONFIG.format(scheme=scheme, settings=settings))
    return ["-m", "torchbucket", "train", folder / "config.toml"]


@pytest.mark.slow
def test_demo(server, tmp_path):
    output = run_python(["-m", "torchbucket", "demo", "--folder", tmp_path], server)
    assert float(re.search(r"Accuracy: ([\d.]+)%", output)[1]) >= 75
    assert "objects a second" in output
    run_python(["-m", *shlex.split(output.partition("Next, try:")[2])], server)
    rows = (tmp_path / "predictions.csv").read_text("utf-8-sig").splitlines()[1:]
    assert sum(",sneaker," in row for row in rows) > len(rows) / 2
    assert server.take_log() == []  # the endpoint in the user's variables is left alone


@pytest.mark.parametrize("name", ["config.toml", "model/config.json"])
def test_the_demo_replaces_nothing_of_the_users(name, tmp_path):
    make_tree(tmp_path, {name: b"mine"})
    with pytest.raises(tb.ConfigError, match="holds work of yours"):
        run_demo(tmp_path)
    assert tree_of(tmp_path) == {name: b"mine"}


def test_train_killed_mid_upload_goes_on_from_the_last_whole_checkpoint(server, config, tmp_path):
    server.put(shaded_images(64, "train") | shaded_images(10, "test"))
    command = train_command(
        tmp_path, "bos", "epochs = 3\nbatch_size = 8\ncheckpoint_every_steps = 5"
    )
    server.inject(Fault("late", "put", key="000000000015-", delay_s=600))
    with started(command, server):
        wait_until(lambda: any("000000000015-" in key for key in server.keys()))
    output = run_python(command, server)
    assert "Resuming from step 10 " in output
    assert re.search(r"^images/accuracy +1.0000$", output, re.MULTILINE)
    assert tb.Checkpoints("bos://bucket/run/checkpoints", config=config).steps() == [16, 20, 24]
    others = ["owner", "samples", "waypoints", "more waypoints", "weights", "log", "results", "run"]
    assert sum(key.startswith("run/") for key in server.keys()) == 3 * 2 + len(others)


def test_an_error_is_one_plain_line(server, tmp_path):
    with started(["-m", "torchbucket", "train", tmp_path / "\x1b[2Jnone.toml"], server) as process:
        output, _ = process.communicate()
    assert process.returncode == 1
    assert re.fullmatch(r"Error: .*No such file.*\\x1b\[2Jnone.toml'\n", output)


def test_options_that_could_have_no_effect_are_refused(server, tmp_path):
    arguments = ["-m", "torchbucket", "run", "--no-restore", "--restore-only", "*.pt", "true"]
    with started(arguments, server) as process:
        assert "--restore-only or --no-restore" in process.communicate()[0]
    with pytest.raises(tb.ConfigError, match="size_hint_bytes is for writing"):
        tb.open(tmp_path / "file", size_hint_bytes=1)


class Breaker(socketserver.ThreadingTCPServer):
    """A relay to a store that freezes half-way through the upload of one key."""

    daemon_threads = True

    def __init__(self, port, key):
        self.port, self.key, self.has_frozen = port, key, threading.Event()
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.socket.listen(1024)
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, _):
        with socket.create_connection(("127.0.0.1", self.port)) as store:
            store.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.relay, args=(store, client), daemon=True).start()
            self.relay(client, store)

    def relay(self, source, target):
        with contextlib.suppress(OSError):  # connections break when the job is killed
            while data := source.recv(1 << 16):
                if data.startswith(b"PUT") and self.key in data[:200]:
                    target.sendall(data[:4096])
                    self.has_frozen.set()
                    threading.Event().wait(10)
                    return
                target.sendall(data)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_all_of_fashion_mnist_from_minio(minio, tmp_path):
    """Needs Debian's dataset-fashion-mnist."""
    store, _ = connect("s3://bucket", config_for(minio))
    for split, name in [("train", "train"), ("test", "t10k")]:
        pairs = zip(
            *read_idx_pair(f"{FASHION_MNIST}/{name}-images-idx3-ubyte.gz", None), strict=True
        )
        futures = (
            Future(store.put, f"{split}/{y}/{n}.png", png(x)) for n, (x, y) in enumerate(pairs)
        )
        list(run_all(futures))
    command = train_command(tmp_path, "s3", "epochs = 5\n[optimizer]\nlr = 0.002")
    with Breaker(int(minio.endpoint.rpartition(":")[2]), b"step-000000001000-") as breaker:
        with started(command, breaker):
            assert breaker.has_frozen.wait(600)
        breaker.shutdown()
    with started(command, minio) as process:
        print(output := process.communicate()[0])
    assert "Resuming from step 938 " in output
    assert float(re.search(r"\nimages/accuracy +([\d.]+)", output)[1]) >= 0.88
