"""The recipe causal-lm, with a very small GPT-2."""

import json
import math
import os
import signal

import pytest
import torch
from typer.testing import CliRunner

import torchbucket as tb
from support import environment_for, make_tree
from texts import corpus, joined, shrink, sizes_for, word_tokenizer
from torchbucket.cli._main import app
from torchbucket.recipes import Project, read_config
from torchbucket.recipes.causal_lm._head import CausalHead
from training import assert_same_weights, read_log, run_ranks

CONFIG = """
output = "{folder}/run"
data = "s3://bucket/"
tokens = 2880
batch_size = 6
steps_per_epoch = 12
checkpoint_every_steps = 4
keep_checkpoints = 20
log_every_steps = 5
num_workers = 0
device = "cpu"
optimizer.lr = 0.01
scheduler = {{name = "cosine", warmup = 3}}
model.args.config = {{model_type = "gpt2", n_layer = 1, n_head = 2, n_embd = 16, n_positions = 24}}

[tasks.lm]
recipe = "causal-lm"
tokenizer = "{folder}/tokenizer"
length = 16
max_new_tokens = 5
sources.web = {{train = "web", valid = "web-valid", weight = 2}}
sources.books = {{train = "books", valid = "books-valid"}}
"""


@pytest.fixture
def project(server, tmp_path, monkeypatch, small_lanes):
    for name, value in environment_for(server).items():
        monkeypatch.setenv(name, value)
    for seed, (name, kind) in enumerate([("web", "parquet"), ("books", "jsonl.zst")]):
        server.put(corpus(kind, sizes_for(400, 30, seed), folder=name))
        server.put(corpus(kind, sizes_for(12, 30, 5), folder=f"{name}-valid"))
    word_tokenizer().save_pretrained(tmp_path / "tokenizer")
    (path := tmp_path / "lm.toml").write_text(CONFIG.format(folder=tmp_path))
    return path


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def train(path, *overrides, allow=(), before_step=int):
    """Returns this rank's batches by step."""
    executor, seen, plain = (
        Project(read_config(path, overrides), None, allow).executor,
        {},
        CausalHead.forward,
    )

    def forward(self, model, batch):
        if torch.is_grad_enabled():
            before_step(executor.step + 1)
            seen[executor.step + 1] = batch["input_ids"].tolist()
        return plain(self, model, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CausalHead, "forward", forward)
        executor.train()
    return seen


def train_as_rank(path, environment, *overrides, kill_at=0):
    os.environ |= environment
    shrink()

    def kill(step):
        if step == kill_at:
            os.killpg(0, signal.SIGKILL)

    print(json.dumps(list(train(path, *overrides, before_step=kill).values())))


def on_ranks(count, path, *overrides, **options):
    codes, outputs = run_ranks(
        count, path.parent, train_as_rank, path, dict(os.environ), *overrides, **options
    )
    assert codes == [-signal.SIGKILL if options else 0] * count, outputs
    return not options and joined(json.loads(output.splitlines()[-1]) for output in outputs)


@pytest.mark.slow
def test_killed_three_times_it_ends_as_an_unbroken_run(project, tmp_path):
    whole = on_ranks(1, project, f"output={tmp_path}/whole")
    assert len(whole) == 30
    speed = json.loads((tmp_path / "whole/log.jsonl").read_text().splitlines()[-1])
    assert speed["tokens_per_s"] == pytest.approx(16 * speed["samples_per_s"])
    for step, workers in [(7, 2), (14, 0), (27, 1)]:
        on_ranks(1, project, f"num_workers={workers}", kill_at=step)
    assert (rest := on_ranks(1, project)) == whole[-len(rest) :]
    assert len(rest) <= 10
    assert_same_weights(tmp_path / "whole", tmp_path / "run")
    last = read_log(tmp_path / "run")[-1]
    each = [last[f"lm/perplexity/{name}"] for name in ("web", "books")]
    assert each == pytest.approx([math.exp(last["lm/loss"])] * 2, rel=1e-4)  # they are alike
    assert each[0] < 90


@pytest.mark.slow
def test_two_sharded_ranks_go_on_as_one_and_as_three(project, tmp_path):
    whole = list(train(project, f"output={tmp_path}/whole").values())
    assert on_ranks(2, project, "fsdp=true", "tokens=", "steps=9") == whole[:9]
    assert list(train(project, "tokens=", "steps=17").values()) == whole[9:17]
    assert on_ranks(3, project) == whole[17:]


def peeked(path, step, *options):
    """Each sample's text, and the documents' names."""
    head, *lines = command("peek", path, "--step", step, "--whole", *options).splitlines()
    assert head == f"Step {step}: 6 samples of lm"
    rows = [line.split("  ") for line in lines]
    texts = [" ".join(row[4][1:-1] for row in rows if row[0] == str(n)) for n in range(6)]
    return [word_tokenizer()(text)["input_ids"] for text in texts], rows


@pytest.mark.slow
def test_peek_shows_a_step_and_its_data_can_be_skipped(project, server, tmp_path, monkeypatch):
    monkeypatch.setattr("torchbucket.train.feeding._feeding._TOKENS_A_WAYPOINT", 1)
    before = peeked(project, 21)[0]
    whole = train(project, "tokens=", "steps=40")
    assert before == whole[21] == peeked(project, 21)[0]
    assert peeked(project, 1)[0] == whole[1]
    tokens, rows = peeked(project, 40)
    assert tokens == whole[40]
    for _, source, name, _, text in rows:
        uri, number = name.rsplit(":", 1)
        assert uri.startswith(f"s3://bucket/{source}/")
        if source == "web":
            row = tb.ObjectDataset.from_parquet(uri)[int(number) - 1]
        else:
            row = json.load(tb.ObjectDataset.from_lines(uri)[int(number) - 1])
        assert text[1:-1].removesuffix("<eos>").strip() in row["text"]

    skipping = "skip_steps=[[19, 23]]"
    with pytest.raises(tb.DataError, match=r"back from step 40 to 16.*--allow-change skip_steps"):
        train(project, skipping)
    after = train(project, skipping, allow=["skip_steps"])
    assert after == {step: whole[step + 5 * (step >= 19)] for step in range(17, 31)}
    assert peeked(project, 25)[0] == after[25]
    assert train(project, skipping, "tokens=", "steps=32") == {31: whole[36], 32: whole[37]}


def test_new_weights_and_another_tokenizer_need_permission(project, tmp_path):
    train(project, "tokens=", "steps=8")
    heavier = "tasks.lm.sources.books.weight=1000"
    with pytest.raises(tb.DataError, match=r"--allow-change tasks\.lm\.weights"):
        train(project, heavier)
    after = train(project, heavier, allow=["tasks.lm.weights"])
    tokens, rows = peeked(project, 30, "--set", heavier)
    assert (tokens, {row[1] for row in rows}) == (after[30], {"books"})
    word_tokenizer(89).save_pretrained(tmp_path / "other")
    with pytest.raises(
        tb.DataError, match=r"tasks\.lm\.tokenizer was .*/tokenizer., and is now .*/other"
    ):
        train(project, heavier, f"tasks.lm.tokenizer={tmp_path}/other")


@pytest.mark.slow
def test_it_deploys_for_transformers_completes_prompts_and_is_fine_tuned(project, server, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    server.put({"counting/a.txt": 2000 * (" ".join(f"w{n}" for n in range(30)) + "\n").encode()})
    project.write_text(
        project.read_text().replace('train = "web"', 'train = "counting"').replace("0.01", "0.03")
    )
    assert "valid/lm: " in command("check", project)
    command("train", project)
    command("deploy", project)
    folder, prompts = tmp_path / "run/deployed", ["w1 w2 w3", "w7", "w3 " * 21]
    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    assert model.lm_head.weight is model.transformer.wte.weight
    expected = []
    for prompt in prompts:
        count = len((inputs := tokenizer(prompt, return_tensors="pt"))["input_ids"][0])
        tokens = model.generate(**inputs, max_new_tokens=min(5, 24 - count))[0, count:]
        expected.append(tokenizer.decode(tokens, skip_special_tokens=True))
    completed = tb.load_model(folder).predict(prompts)
    assert [text.strip() for text in completed] == expected
    assert expected[0].startswith("w4 w5")
    (tmp_path / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": p}) for p in prompts))
    command("predict", project, tmp_path / "prompts.jsonl", tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text().count(completed[0]) >= 1

    turns = [[("user", f"w{n}"), ("assistant", "w4 w4")] for n in range(90)]
    rows = [{"m": [{"role": role, "content": text} for role, text in each]} for each in turns]
    make_tree(tmp_path, {"chat.jsonl": "\n".join(map(json.dumps, rows)).encode()})
    (tuning := tmp_path / "tune.toml").write_text(f"""
        output = "{tmp_path}/tuned"
        epochs = 4
        batch_size = 5
        num_workers = 0
        optimizer.lr = 0.02
        model.args.pretrained = "{folder}"
        [tasks.lm]
        recipe = "causal-lm"
        train = "{tmp_path}/chat.jsonl"
        column = "m"
        chat = true
        length = 16
        max_new_tokens = 2
    """)
    assert len(train(tuning)) == 4 * 9
    command("deploy", tuning)
    assert tb.load_model(tmp_path / "tuned/deployed").predict(["w8"]) == [" w4 w4"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tasks.lm.length=25", "at most 24 tokens"),
        ("tasks.lm.train=web", "give either train"),
        ("tasks.lm.sources.web.valid=web/000.parquet", "is trained on too"),
        ("tasks.lm.tokenizer=", "need one tokenizer"),
        ("model.args.config.n_layers=2", "has no 'n_layers'"),
        ("model.args.config.vocab_size=9", "the tokenizer has 96 tokens"),
        ("model.args.like=gpt2", "give one of"),
        ("steps=5", "only one of epochs, steps and tokens"),
    ],
)
def test_mistakes_are_named(project, override, message):
    with pytest.raises(tb.ConfigError, match=message):
        Project(read_config(project, [override]))


def test_files_under_a_relative_data_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(make_tree(tmp_path, {"corpus/a.txt": b"w1 w2 w3 w4\n" * 20}))
    word_tokenizer().save_pretrained("tokenizer")
    text = CONFIG.format(folder=tmp_path).partition("sources.web")[0] + 'train = "a.txt"'
    (path := tmp_path / "lm.toml").write_text(text)
    assert Project(read_config(path, ["data=corpus"])).executor.tasks[0].name == "lm"
