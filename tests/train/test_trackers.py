"""The real clients of W&B, MLflow and SwanLab continue a killed run's curve.

MLflow talks to its own server, and the other two to stand-ins. Run it with scripts/test-peers.
"""

import contextlib
import gzip
import json
import os
import subprocess
import textwrap
import urllib.parse
import urllib.request

import pytest

from sites import Site
from support import TESTS, free_port, wait_until
from torchbucket.train.reporting._trackers import _mlflow_name
from training import read_log

BIN = TESTS.parent / ".venv-trackers/bin"
QUIET = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1"}
ODD = "recall/../猫 (old)."
JOB = f"""
    import os, sys, time, torchbucket as tb, training
    output, tracker, epochs, signal = sys.argv[1:]
    def act(executor):
        if executor.step == 11 and signal:  # the checkpoint is of step 8
            while not os.path.exists(signal):
                time.sleep(0.05)
            os.killpg(0, 9)
        return {{{ODD!r}: 1}}
    training.build(
        output, logs=["jsonl", tracker], log_every_steps=1, checkpoint_every_steps=4,
        epochs=int(epochs), callbacks=[tb.Callback(act, every_steps=1)],
    ).train()
"""


class Api(Site):
    """`points` has a (run, step, name, value) for each number received."""

    def __init__(self):
        super().__init__()
        self.points = []

    def answer(self, path, query, request):
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        if request.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        status, reply = self.reply(path, json.loads(body) if body.startswith(b"{") else {})
        return status, {"Content-Type": "application/json"}, json.dumps(reply).encode()

    def curve(self, name):
        return [(run, step, value) for run, step, key, value in self.points if key == name]


class Wandb(Api):
    def __init__(self):
        super().__init__()
        self.rows = {}
        self.variables = {"WANDB_BASE_URL": self.origin, "WANDB_API_KEY": "a" * 40}
        self.variables |= {"WANDB_PROJECT": "p", "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "0.2"}

    def reply(self, path, body):
        if path.endswith("/file_stream"):
            run = path.split("/")[-2]
            for line in body.get("files", {}).get("wandb-history.jsonl", {}).get("content", ()):
                self.rows[run].append(line)
                row = json.loads(line)
                self.points += [(run, row["_step"], *pair) for pair in row.items()]
            return 200, {}
        query, given = body.get("query", ""), body.get("variables") or {}
        project = {"name": "p", "entity": {"name": "e"}}
        if "upsertBucket" in query:
            self.rows.setdefault(run := given["name"], [])
            bucket = {"id": run, "name": run, "displayName": "first", "project": project}
            return 200, {"data": {"upsertBucket": {"bucket": bucket}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.origin}/up"} for name in given["files"]]
            return 200, {"data": {"createRunFiles": {"uploadHeaders": [], "files": files}}}
        if "historyTail" in query:
            run, bucket = given["name"], None
            if (rows := self.rows.get(run)) is not None:
                bucket = {"id": run, "name": run, "historyTail": json.dumps(rows[-1:])}
                bucket |= {"historyLineCount": len(rows), "eventsLineCount": 0, "logLineCount": 0}
                bucket |= {"summaryMetrics": "{}", "config": "{}", "eventsTail": "[]"}
                bucket |= {"wandbConfig": '{"t": 1}'}
            return 200, {"data": {"model": project | {"bucket": bucket}}}
        return 200, {"data": {"viewer": {"id": "1", "entity": "e", "username": "e"}}}


class Swanlab(Api):
    def __init__(self):
        super().__init__()
        self.runs = set()
        self.variables = dict.fromkeys(("SWANLAB_API_HOST", "SWANLAB_WEB_HOST"), self.origin)
        self.variables |= {"SWANLAB_API_KEY": "a" * 21, "SWANLAB_PROJ_NAME": "p"}

    def reply(self, path, body):
        if path.endswith("/login/api_key"):
            user = {"userInfo": {"username": "e"}}
            return 200, {"sid": "s", "expiredAt": "2099-01-01T00:00:00.000Z", **user}
        if path.endswith("/project/e/p"):
            counts = {"_count": {"experiments": 0}, "group": {"username": "e"}}
            return 200, {"cuid": "p", "name": "p", "path": "/e/p", **counts}
        if path.endswith("/experiment"):
            status = 200 if body["cuid"] in self.runs else 201
            self.runs.add(body["cuid"])
            return status, body
        if "/summaries/" in path:
            last = {name: step for run, step, name, _ in self.points if path.endswith(run)}
            return 200, {"scalar": [{"key": name, "step": step} for name, step in last.items()]}
        if body.get("type") == "scalar":
            run = body["experimentId"]
            self.points += [(run, m["index"], m["key"], m["data"]) for m in body["metrics"]]
        return 200, {}


class Mlflow:
    def __init__(self, port):
        self.variables = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}"}

    def ask(self, path, body=None):
        request = urllib.request.Request(
            f"{self.variables['MLFLOW_TRACKING_URI']}/api/2.0/mlflow/{path}",
            body and json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)

    def curve(self, name):
        runs = self.ask("runs/search", {"experiment_ids": ["0"]}).get("runs", ())
        key = urllib.parse.quote(_mlflow_name(name))
        return [
            (run, point["step"], point["value"])
            for run in (each["info"]["run_id"] for each in runs)
            for point in self.ask(
                f"metrics/get-history?run_id={run}&metric_key={key}&max_results=99"
            ).get("metrics", ())
        ]


@contextlib.contextmanager
def mlflow_server(folder):
    command = [BIN / "mlflow", "server", "--host", "127.0.0.1", "--port", str(port := free_port())]
    command += ["--workers", "1", "--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    variables = os.environ | QUIET | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(command, cwd=folder, env=variables, start_new_session=True) as process:

        def is_ready():
            with contextlib.suppress(OSError):
                return Mlflow(port).curve("a") == []

        try:
            wait_until(is_ready, 120)
            yield Mlflow(port)
        finally:
            os.killpg(process.pid, 9)


@pytest.mark.peers
@pytest.mark.timeout(600)
@pytest.mark.parametrize("tracker", ["wandb", "mlflow", "swanlab"])
def test_one_curve_through_a_kill_and_more_epochs(tracker, tmp_path):
    output, signal = tmp_path / "first", tmp_path / "kill"
    make = {"wandb": Wandb, "swanlab": Swanlab, "mlflow": lambda: mlflow_server(tmp_path)}[tracker]

    def job(epochs, signal=""):
        command = [BIN / "python", "-c", textwrap.dedent(JOB), output, tracker, str(epochs), signal]
        variables = os.environ | QUIET | service.variables | {"PYTHONPATH": str(TESTS)}
        return subprocess.Popen(command, cwd=tmp_path, env=variables, start_new_session=True)

    with make() as service:
        first = job(2, signal)
        try:
            wait_until(lambda: first.poll() is not None or len(service.curve("lr")) == 10)
        finally:
            signal.touch()
        assert [first.wait(), job(2).wait(), job(3).wait()] == [-9, 0, 0]
        for name in ("lr", "train/kind/loss", "kind/accuracy"):
            runs, steps, values = zip(*service.curve(name), strict=True)
            expected = {row["step"]: row[name] for row in read_log(output) if name in row}
            assert (len(set(runs)), list(steps)) == (1, list(expected))
            assert list(values) == pytest.approx(list(expected.values()))
        assert [step for _, step, _ in service.curve("test/kind/loss")] == [14, 21]


def test_names_that_mlflow_would_refuse_stay_apart():
    names = ["a/猫 1.5-b", "a/cat (old)", "a/cat [old]", "a/../b", "a//b", "/a.", "a /b/"]
    assert list(map(_mlflow_name, names)) == [
        "a/猫 1.5-b",
        "a/cat _28_old_29_",
        "a/cat _5b_old_5d_",
        "a/_2e__2e_/b",
        "a_2f__2f_b",
        "_2f_a_2e_",
        "a_20_/b_2f_",
    ]
