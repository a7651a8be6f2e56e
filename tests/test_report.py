import base64
import io
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import torchbucket as tb
from image_runs import command, executor_for, shades, succeeds
from support import FIXTURES, make_tree
from torchbucket.report import write_report
from torchbucket.report._charts import Marks, chart

NASTY = '<script>alert("é")&amp;'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def report_of(*arguments):
    succeeds("report", *arguments)
    return Page(Path("report.html").read_text("utf-8"))


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_that_was_restarted_and_has_odd_names():
    named = {path.replace("dark", NASTY): data for path, data in shades(8).items()}
    make_tree("d", named)
    make_tree(
        "v", dict(list(named.items())[6:10]) | {f"light/{NASTY}.png": named[f"{NASTY}/0.png"]}
    )
    task, more = 'train = "d"\nvalid = "v"', 'best = "t/accuracy"\nlog_every_steps = 1'
    executor_for(".", task, f"epochs = 1\n{more}").train()
    executor_for(".", task, more).train()
    page = report_of("run")
    assert "script" not in {tag for tag, _ in page.tags}
    assert {"Resumed from step 2", "Checkpoint of step 8", "Waiting for data", NASTY} <= set(
        page.texts
    )
    (picture,) = (own for tag, own in page.tags if tag == "img")
    assert picture["alt"] == f"light/{NASTY}.png"
    pixels = Image.open(io.BytesIO(base64.b64decode(picture["src"].partition(",")[2])))
    assert (pixels.size, pixels.convert("L").getextrema()[1] < 60) == ((28, 28), True)
    assert "\n".join(page.texts).count("light\n1\n2\n66.7%") == 1
    shutil.rmtree("d")
    page = report_of("run")
    assert "66.7%" in page.texts
    assert any(text.startswith("The worst mistakes are not shown") for text in page.texts)


def test_a_run_that_is_still_going():
    make_tree("d", shades(8))
    executor, pages = executor_for(".", 'train = "d"'), []

    def look(*_):
        if executor.step in (0, 5):
            executor._run.wait()
            pages.append(report_of("run"))

    executor.model.register_forward_hook(look)
    executor.train()
    assert [page.texts.count("Running") for page in pages] == [1, 1]
    assert ["polyline" in dict(page.tags) for page in pages] == [False, True]
    assert tb.list_runs("run")[0].state == "finished"


def test_a_run_of_version_1_and_mistakes_in_the_command():
    assert "Curves" in report_of(FIXTURES / "executor-v1").texts
    shutil.copytree(FIXTURES / "executor-v1", "runs/a")
    assert "is no run, but has some below it" in command("report", "runs")[2]
    assert "must end in .html" in command("report", "runs/a", "runs/a/model.pt")[2]


@pytest.mark.parametrize(
    "values", [[0.0], [3.0] * 5, [1e-9, 2e-9], [-5.0, 1e30], [1.0] * 9999 + [9.0, 1.0]]
)
def test_any_curve_fits_its_chart_and_keeps_its_peak(values):
    svg = chart("a", {"": list(enumerate(values, 1))}, Marks([], [], None, len(values)))
    heights = [float(point.split(",")[1]) for point in re.search(r'points="(.*?)"', svg)[1].split()]
    assert len(heights) <= 400
    assert 12 <= min(heights) <= max(heights) <= 200
    assert len(set(heights)) == len(set(values))


@pytest.mark.parametrize(
    "values", [[0.99991, 0.99995], [12_340.0, 12_350.0], [2.0, 1.7e308], [0.0, 5e-324]]
)
def test_an_axis_has_different_numbers(values):
    svg = chart("a", {"": list(enumerate(values, 1))}, Marks([1, 9], [], None, 2))
    numbers = re.findall(r'"end">(.*?)<', svg)
    assert len(set(numbers)) == len(numbers) > 1
    assert not re.search("nan|inf|step 9", svg)


def test_the_log_and_results_of_a_users_own_loop():
    (checkpoints := tb.Checkpoints("run/checkpoints")).save(3, {"weight": 1})
    checkpoints.wait()
    rows = ['{"step": 1, "loss": 2, "phase": "a"}', '{"step": 2, "loss": NaN}', "", "[1]"]
    rows += ['{"loss": 1}', '{"step": 3, "loss": 1, "train/train/loss": 1, "train/loss": 2}']
    make_tree("run", {"log.jsonl": "\n".join(rows).encode(), "results.json": b"[]"})
    page = report_of("run")
    charts = [own["aria-label"] for tag, own in page.tags if tag == "svg"]
    assert charts == ["train/loss", "loss"]
    assert {"validation 2 at step 3", ", with a checkpoint at step 3."} <= set(page.texts)


@pytest.mark.parametrize(("count", "as_loader"), [(3, False), (3, True), (1001, False)])
def test_the_mistakes_of_a_task_of_the_users_own(count, as_loader):
    data = [(torch.eye(count)[given], true) for given, true in [(0, 0), (1, 2)]]
    task = tb.Task(
        "t",
        train=list(data),
        valid=DataLoader(data) if as_loader else data,
        loss=lambda model, batch: model(batch[0]).sum(),
        metrics=tb.class_metrics([f"c{n}" for n in range(count)]),
        metric_inputs=lambda model, batch: (batch[0], batch[1].int()),
    )
    model = torch.nn.Linear(count, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    executor = tb.Executor(
        model, [task], optimizer=optimizer, output="run", batch_size=2, device="cpu"
    )
    executor.train()
    write_report("run", "report.html", lambda: executor, None)
    text = "".join(Page(Path("report.html").read_text("utf-8")).texts)
    assert re.search(r"Worst mistakes: t\s+c?2, taken for c?1 ", text)
