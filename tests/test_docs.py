"""The examples in the README and the docs run as they stand."""

import csv
import inspect
import io
import json
import os
import random
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
import tomli
from PIL import Image

import torchbucket as tb
from archives import tarred, zipped
from corpora import files_of, zstd
from image_runs import succeeds
from recipes.language.sentences import conllu, english, read_rows, run_command
from support import TESTS, environment_for, free_port, run_python, script, started
from texts import word_tokenizer
from training import run_ranks, succeed

DOCS = TESTS.parent / "docs"
PAGES = [*sorted(TESTS.parent.glob("README*.md")), *sorted(DOCS.rglob("*.md"))]
LANGUAGE, GUIDE = DOCS / "guides/language.md", DOCS / "guides/fine-tuning.md"
START, MACHINES = DOCS / "start.md", DOCS / "guides/several-machines.md"
CLOUD = DOCS / "guides/cloud-jobs.md"
TRANSLATIONS = {page: page.with_suffix(".zh-CN.md") for page in (START, TESTS.parent / "README.md")}
# These have tests of their own below.
APART = {LANGUAGE, GUIDE, MACHINES, START, *TRANSLATIONS.values()}


def blocks(page, language):
    fence = rf"^```{language}(?: title=\S+)?\n(.*?)^```"
    return re.findall(fence, page.read_text(), re.DOTALL | re.MULTILINE)


def in_other_shapes(photos):
    return {
        "flowers.zip": zipped(photos),
        "flowers.csv": "\n".join(["path,kind", *(f"{key},rose" for key in photos)]).encode(),
        "texts/a.jsonl": b'{"text": "a"}\n',
        **files_of("parquet", [20]),
        "tokens/a.bin": bytes(1 << 14),
        "texts/b.jsonl.zst": zstd.compress(b'{"text": "b"}\n'),
        "streets/images/1.jpg": b"",
        "streets/masks/1_mask.png": b"",
        **{f"shards/train-00{n}.tar": tarred({"1.jpg": b"", "1.cls": b"0"}) for n in range(2)},
    }


def commands(page):
    return [shlex.split(line, comments=True) for line in "".join(blocks(page, "sh")).splitlines()]


def as_script(variables, *arguments):
    """`python ARGUMENTS`, in a process that has imported PyTorch already."""
    os.chdir(variables["PWD"])
    os.environ.update(variables)
    sys.argv[:] = arguments
    runpy.run_path(arguments[0], run_name="__main__")


def run_command_line(words):
    *words, sign, name = words if ">" in words else [*words, None, None]
    assert words[0] == "torchbucket"
    printed = succeeds(*words[1:])
    if sign:
        Path(name).write_text(printed)


@pytest.fixture
def examples(server, tmp_path, monkeypatch):
    """The files that the pages take the reader to have, and the variables that reach them."""
    Image.new("RGB", (40, 30)).save(photo := io.BytesIO(), "JPEG")
    photos = {f"flowers/{n % 2}/{n}.jpg": photo.getvalue() for n in range(20)}
    server.put(photos | in_other_shapes(photos))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", environment_for(server) | {"PWD": str(tmp_path)})
    return os.environ


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p not in APART and any(blocks(p, k) for k in ("python", "toml", "sh"))],
    ids=lambda page: page.name,
)
def test_examples(page, examples, server, tmp_path):
    if "tokenizer" in "".join(blocks(page, "python") + blocks(page, "toml")):
        word_tokenizer().save_pretrained("tokenizer")
    given = "dataset = range(3)\n"  # which the page on moving takes the reader to have
    Path("example.py").write_text(given + "\n".join(blocks(page, "python")))
    Path("config.toml").write_text("".join(blocks(page, "toml")[:1]))
    if page == CLOUD:  # whose examples do their work at exit
        for arguments in (["example.py"], *(["-m", *words] for words in commands(page))):
            run_python(arguments, server)
        return
    succeed(1, tmp_path, as_script, examples, "example.py")
    for words in commands(page):
        run_command_line(words)


def test_the_first_tutorial(tmp_path, monkeypatch):
    port, nowhere = str(free_port()), SimpleNamespace(endpoint="http://127.0.0.1:1")
    exports = blocks(START, "sh")[0].replace("9000", port).splitlines()
    assert blocks(START, "console")[1:] == ["torchbucket serve\n"]
    with started(["-m", "torchbucket", "serve", "--port", port], nowhere) as server:
        printed = (line.strip() for line in server.stdout if line.startswith("export "))
        assert [next(printed) for _ in exports] == exports
        variables = dict(line.removeprefix("export ").split("=") for line in exports)
        monkeypatch.setattr(os, "environ", {**os.environ, **variables, "PWD": str(tmp_path)})
        monkeypatch.chdir(tmp_path)
        Path("train.py").write_text(blocks(START, "python")[0])
        Path("config.toml").write_text(blocks(START, "toml")[0])
        runs = []
        for words in commands(START)[len(exports) :]:
            if words[0] == "python":
                runs.append(run_ranks(1, tmp_path, as_script, os.environ, *words[1:]))
            else:
                run_command_line(words)
    assert [code for (code,), _ in runs] == [0, -9, 0]
    unbroken, _, resumed = (output for _, (output,) in runs)
    assert "Resuming from step 60 " in resumed
    assert re.search(r"Weights: \w{12}", unbroken)[0] in resumed
    assert "data:image/" in Path("report.html").read_text()


@pytest.mark.slow
def test_several_machines(examples, config):
    Path("train.py").write_text(blocks(MACHINES, "python")[0])
    variables = examples | {"MASTER": "127.0.0.1", "CARDS": "1"}
    variables |= {"PET_MASTER_PORT": str(free_port())}
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    lines = blocks(MACHINES, "sh")[0].splitlines()
    machines = [subprocess.Popen(line, shell=True, env=variables) for line in lines]
    assert [machine.wait() for machine in machines] == [0, 0]
    assert tb.Checkpoints("s3://bucket/runs/ranks", config=config).steps() == [6]


def test_the_script_for_several_machines_on_one(examples, tmp_path):
    Path("train.py").write_text(blocks(MACHINES, "python")[0])
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    succeed(
        1, tmp_path, as_script, examples | alone | {"MASTER_PORT": str(free_port())}, "train.py"
    )
    assert tb.Checkpoints("s3://bucket/runs/ranks").steps() == [6]


@pytest.mark.parametrize("page", TRANSLATIONS, ids=lambda page: page.name)
def test_a_translation_has_the_same_examples(page):
    def code_of(page):
        return [re.sub(" +#.*", "", block) for block in blocks(page, r"\w+")]

    assert code_of(TRANSLATIONS[page]) == code_of(page) != []


def test_the_reference_is_up_to_date():
    pages = runpy.run_path(TESTS.parent / "scripts/reference.py")["pages"]()
    assert {path: path.read_text() for path in pages} == pages, "run scripts/reference.py"


def test_the_reference_has_every_public_name_with_its_arguments():
    listed = "".join(page.read_text() for page in DOCS.glob("reference/*.md"))
    assert set(re.findall(r"::: torchbucket\.(\w+)$", listed, re.MULTILINE)) == set(tb.__all__)
    returned = {"ObjectDataset", "Item", "Chunk", "DeployedModel", "Job"}  # by other functions
    missing = []
    for name in tb.__all__:
        value = getattr(tb, name)
        methods = inspect.getmembers(value, callable) if inspect.isclass(value) else []
        own = [
            m
            for key, m in methods
            if key[0].islower() and "torchbucket" in str(inspect.getmodule(m))
        ]
        if name in ("Item", "Format", "StorageReader", "StorageWriter", "Task"):
            own = []  # whose methods users do not call
        is_made = not (name in returned or name.endswith("Error") or name == "Logger")
        for each in [value] * is_made + own:
            keys = set(inspect.signature(each).parameters) - {"self"}
            described = set(re.findall(r"^ +\**(\w+): ", inspect.getdoc(each) or "", re.MULTILINE))
            missing += [f"{each.__qualname__}({key})" for key in keys - described]
    assert missing == []


def test_the_schema_takes_every_example_and_refuses_mistakes():
    validator = jsonschema.Draft202012Validator(schema := json.loads(succeeds("schema")))
    validator.check_schema(schema)
    texts = [text for page in PAGES for text in blocks(page, "toml")]
    texts += [path.read_text() for path in TESTS.parent.glob("examples/*/*.toml")]
    assert len(texts) > 10
    for text in texts:
        validator.validate(tomli.loads(text))
    good = 'output = "o"\n{}\n[tasks.a]\nrecipe = "image-classification"\ntrain = "t"\n{}'
    short = good.format(
        'model = "lenet5"\nlogs = "wandb"\nstore.max_attempts = 3', 'augment = "flip"'
    )
    validator.validate(tomli.loads(short))
    tops = [
        "epoch = 2",
        "epochs = 0",
        'logs = ["x"]',
        "optimizer.rate = 1",
        "store.credentials = 1",
    ]
    tops += ['model = {name = "bilstm", args = {size = 1}}']
    for wrong in [*((top, "") for top in tops), ("", "length = 9"), ("", "channels = 2")]:
        assert not validator.is_valid(tomli.loads(good.format(*wrong))), wrong
    for recipe, key in [("tagging", "layers = 1"), ("causal-lm", 'like = "a"')]:
        text = good.replace("image-classification", recipe)
        assert validator.is_valid(tomli.loads(text.format(f"model.args.{key}", "")))
        assert not validator.is_valid(tomli.loads(text.format(f"model.args.x{key}", "")))


def test_the_recipe_of_a_user(server, tmp_path, monkeypatch):
    page = DOCS / "config.md"
    Image.new("L", (9, 9), 51).save(photo := io.BytesIO(), "PNG")
    server.put({f"flowers/{n}.png": photo.getvalue() for n in range(8)})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_recipes.py").write_text(blocks(page, "python")[-1])
    (tmp_path / "c.toml").write_text(blocks(page, "toml")[-1])
    source = """
        import pytest, torchbucket as tb
        from torchbucket.recipes import Project, read_config
        def project(*more):
            quick = ["epochs=30", "optimizer.lr=0.01", "num_workers=0"]
            return Project(read_config("c.toml", [*quick, *more]))
        trained = project()
        trained.executor.train()
        expected = trained.executor.predict(trained.read_inputs("s3://bucket/flowers", None))
        assert expected == pytest.approx([0.2] * 8, abs=0.1)
        folder = trained.executor.deploy()
        assert tb.load_model(folder, trust=True).predict("s3://bucket/flowers") == expected
        with pytest.raises(tb.ConfigError, match="would import the recipe 'my_recipes:"):
            tb.load_model(folder, model=trained.executor.model)
        with pytest.raises(tb.ConfigError, match="brightness.sice: unknown key; did you mean"):
            project("tasks.brightness.sice=2")
        with pytest.raises(tb.DataError, match="tasks.brightness.size was 4, and is now 2"):
            project("tasks.brightness.size=2").executor.train()
    """
    run_python(script(source), server)


def test_language_examples(server, tmp_path, monkeypatch, capsys):
    """Its Python needs what its commands make. They run in this process, which is quicker."""
    text = conllu(english(random.Random(seed)) for seed in range(5))
    server.put({f"treebank/{name}.conllu": text.encode() for name in ("train", "dev")})
    monkeypatch.setattr(os, "environ", environment_for(server))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.toml").write_text(blocks(LANGUAGE, "toml")[0])
    for command in commands(LANGUAGE):
        run_command(*command[1:])
    assert len(read_rows("trees.jsonl")) == 5
    exec(blocks(LANGUAGE, "python")[0], {})
    assert "['The', 'dog', 'sees', 'the', 'cat', '.']" in capsys.readouterr().out
    assert (tmp_path / "all.conllu").read_text().count("# text = ") == 5

    server.put({"reviews.csv": b"text,label\n" + b"good,yes\nbad,no\n" * 30})
    (tmp_path / "config.toml").write_text(blocks(LANGUAGE, "toml")[1])
    assert "mood: one step ran" in run_command("check", "config.toml")


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_fine_tuning_guide(server, tmp_path, monkeypatch, pytestconfig):
    if not (folder := pytestconfig.getoption("flowers")):
        pytest.skip("give --flowers FOLDER")
    files, old = {}, {}
    for kind in sorted(path for path in Path(folder).iterdir() if path.is_dir()):
        for number, path in enumerate(sorted(kind.glob("*.jpg"))):
            name, data = f"{kind.name}/{path.name}", path.read_bytes()
            if number % 6 == 0:
                files |= {f"new/{name}": data, f"incoming/{path.name}": data}
            elif kind.name == "tulips":
                files[f"data/more/{name}"] = data
            else:
                old[f"flower_photos/{name}"] = data
    old |= {"flower_photos/daisy/page.jpg": b"<html>", "flower_photos/roses/empty.jpg": b""}
    files |= {"data/flowers.zip": zipped(old), "incoming/broken.jpg": data[:5000]}
    server.put(files | {"data/blocklist.txt": b"daisy/page.jpg\nroses/empty.jpg\n"})
    monkeypatch.setattr(os, "environ", environment_for(server))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.toml").write_text(blocks(GUIDE, "toml")[0])
    printed = {}
    for _, verb, *rest in commands(GUIDE):
        done = subprocess.run(
            [sys.executable, "-m", "torchbucket", verb, *rest],
            env=os.environ,
            capture_output=True,
            text=True,
        )
        print(f"$ torchbucket {verb}\n{done.stderr}{done.stdout}")
        assert done.returncode == (3 if verb == "predict" else 0)
        printed[verb] = done.stdout

    scores = {run.name: run.scores["flowers/accuracy"] for run in tb.list_runs("bos://bucket/runs")}
    assert min(scores["first"], scores["five"]) >= 0.85
    assert scores["first"] > scores["second"]
    assert not [key for key in server.keys() if key.startswith("data/")]
    assert float(re.search(r"flowers/accuracy: (.*)", printed["eval"])[1]) >= 0.8
    with open("predictions.csv", encoding="utf-8-sig") as file:
        rows = {row["input"].removeprefix("bos://bucket/"): row for row in csv.DictReader(file)}
    assert "cut off" in rows.pop("incoming/broken.jpg")["error"]
    exec(blocks(GUIDE, "python")[0], example := {})
    incoming = [key for key in files if key.startswith("incoming/") and "broken" not in key]
    found = {key: example["classify"](io.BytesIO(files[key])) for key in incoming}
    assert found == {key: row["label"] for key, row in rows.items()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_chart_shows_the_readmes_figures():
    draw = runpy.run_path(TESTS.parent / "benchmarks/chart.py")["draw"]
    chart = draw((TESTS.parent / "README.md").read_text())
    assert chart.count("torchbucket: ") > 5
    assert chart == (TESTS.parent / "docs/speed.svg").read_text(), "run benchmarks/chart.py"
