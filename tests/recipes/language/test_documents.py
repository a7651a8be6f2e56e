"""Raw text in, and every task's results out."""

import contextlib
import random
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

import pytest

import torchbucket as tb
from recipes.language.sentences import (
    TINY,
    all_english,
    command,
    conllu,
    english,
    read_rows,
    run_command,
    write_corpus,
)
from recipes.language.test_examples import PARSED, TAGGED, TEXT, WORDS
from support import FIXTURES
from torchbucket.recipes.language._boundaries import LONGEST_SENTENCE, sentence_spans
from torchbucket.recipes.language._dictionary import Dictionary

ODD = "“Dog”\u00a0sees\tca\u0301t.\r\n\n  a=b|c #1 _ \u0301 (😀)\u2028 北京。=\u0338 x\x1cy"


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    write_corpus(folder := tmp_path_factory.mktemp("english"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        executor = all_english("epochs=3", "optimizer.lr=0.02").executor
        scores = executor.train()
        assert {v for k, v in scores.items() if not k.endswith("loss")} == {1}
        return executor.deploy(onnx=True)


@pytest.fixture
def model(deployed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tb.load_model(deployed)


def split(text, *more):
    return [text[start:end] for start, end in sentence_spans(text, *more)]


@pytest.mark.parametrize(
    "marked",
    [
        "It rains. |So what? |Go!! |ok then. |fine",
        'Mr. Li met J. K. Smith in the U.S. today. |"Why?" he asked.',
        'He said "no." |Then... he left.',
        "It costs 3.50 at a.com, e.g. here. |We live in the U.S. |The rest do not.",
        "Stocks fall as investors weigh new U.S. data\n|City council approves the new stadium plan",
        '他说。|"你好。"|她笑了。',
        "He is No. 1 here. |He said no. |Then he left.",
        "1. First of all\n|2. Second\n\n|a heading\n|and its text",
        "他说：“好。”|我们走吧！|真的吗?|价格是3.5元。 |It is.",
        "a short line\n|and another one, which is a good deal longer\n|a third\n|the last",
    ],
)
def test_where_sentences_end(marked):
    assert split(marked.replace("|", "")) == [part.strip() for part in marked.split("|")]


@pytest.mark.parametrize("width", [40, 72, 120])
def test_wrapped_lines_are_joined(width):
    for sentence, between in [
        ("The old Dog sees Jane Smith " * 9 + "go.", " "),
        ("天很蓝，" * 40 + "好。", ""),
    ]:
        paragraph = textwrap.fill(between.join([sentence] * 3), width)
        found = split(f"Title\n\n{paragraph}\n\n{paragraph}")
        assert ["".join(s.split()) for s in found] == ["Title", *["".join(sentence.split())] * 6]


def test_sentences_cover_any_text_and_are_never_too_long():
    draw, parts = random.Random(0), [*".!?。”\n\n ,", "Mr", "word ", "北京", "x" * 700, "a b" * 200]
    for _ in range(300):
        text = "".join(draw.choices(parts, k=draw.randrange(30)))
        kept = Dictionary(["北京。北京", ". word"]).find(text)
        spans = list(sentence_spans(text, (), kept))
        assert "".join("".join(text[a:b] for a, b in spans).split()) == "".join(text.split())
        assert all(
            0 < b - a <= LONGEST_SENTENCE and text[a:b] == text[a:b].strip() for a, b in spans
        )
        assert all(any(a <= start and end <= b for a, b in spans) for start, end in kept)


@pytest.mark.parametrize(
    "data",
    [
        "云计算\nNew York\ncat\n".encode(),
        "云计算 5 n\r\n\r\n New  York \r\ncat\tNOUN".encode("utf-8-sig"),
        "云计算 5\nNew York 3 ns\ncat 12 eng".encode("utf-16"),
    ],
)
def test_a_dictionary_as_people_save_it(data, tmp_path):
    (tmp_path / "words.txt").write_bytes(data)
    text = "用云计算cat在New\nYork, cats and a bobcat"
    found = Dictionary.of(tmp_path / "words.txt", "utf-8", None).find(text)
    assert [text[start:end] for start, end in found] == ["云计算", "cat", "New\nYork"]


def test_a_dictionary_in_other_scripts_without_spaces():
    assert Dictionary(["กรุงเทพ"]).find("ฉันไปกรุงเทพวันนี้") == [(5, 12)]


def test_every_task_from_one_pass(model):
    passes = []
    model.model.register_forward_hook(lambda *_: passes.append(1))
    (_, second), nothing, (given,) = model.predict([f"a cat sees! {TEXT}", " ", WORDS])
    assert (len(passes), nothing) == (1, [])
    assert [second[key] for key in ("input", "start", "end", "text")] == [0, 12, 37, TEXT]
    assert second["words"] == given["words"] == WORDS
    assert second["offsets"][-2:] == [[33, 36], [36, 37]]
    tasks = second["tasks"]
    assert {"words": WORDS, **tasks["pos"]} == TAGGED
    assert {"words": WORDS, **tasks["parse"]} == PARSED
    into_cat = [arc for arc in tasks["graph"]["arcs"] if arc["word"] == 6]
    assert [(arc["head"], arc["relation"]) for arc in into_cat] == [(3, "dep"), (4, "obj")]
    (verb,) = tasks["roles"]["predicates"]
    assert (verb["text"], verb["start"], verb["first_word"]) == ("sees", 24, 4)
    subject = {"text": "the big dog", "label": "ARG0", "start": 12, "end": 23}
    assert verb["arguments"][0] == subject | {"first_word": 1, "last_word": 3}
    assert verb["arguments"][1]["text"] == "the cat"
    assert model.predict([WORDS], task="roles") == [{"words": WORDS, **given["tasks"]["roles"]}]
    assert model.predict([""], task="roles") == [{"words": [], "predicates": []}]
    assert model.predict([""], task="graph") == [{"words": [], "arcs": []}]


def test_a_dictionary_keeps_words_and_sentences_whole(model):
    ((sentence,),) = model.predict(
        ["Yahoo! Inc sees New York."], dictionary=["Yahoo! Inc", "New York"]
    )
    assert sentence["words"] == ["Yahoo! Inc", "sees", "New York", "."]


def test_a_model_of_one_task_gives_sentences_if_asked():
    model = tb.load_model(FIXTURES / "deployed-huggingface-v1")
    (sentences,) = model.predict(["the dog. the cat."], task="all")
    assert [sentence["text"] for sentence in sentences] == ["the dog.", "the cat."]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("between", ["\n\n", "\n", " "])
def test_offsets_count_in_the_file_wherever_it_is_cut(model, encoding, between, monkeypatch):
    text = between.join([TEXT, "北京 sees the cat!"] * 20)
    Path("in.txt").write_text(text, encoding, newline="\r\n")
    (whole,) = model.predict("in.txt")
    monkeypatch.setattr("torchbucket.recipes.language._files._PIECE", 37)
    monkeypatch.setattr("torchbucket.recipes.language._documents._LONGEST_PARAGRAPH", 240)
    assert model.predict("in.txt", "out.jsonl", batch_size=1) == []
    assert [row["offsets"] for row in read_rows("out.jsonl")] == [row["offsets"] for row in whole]
    assert [text[row["start"] : row["end"]] for row in whole] == [TEXT, "北京 sees the cat!"] * 20
    assert all([text[a:b] for a, b in row["offsets"]] == row["words"] for row in whole)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "chat.txt",
            "Li:\tThe dog runs.\nWu:\tIt is good.\n",
            ["Li:\tThe dog runs.", "Wu:\tIt is good."],
        ),
        ("chat.txt", "甲\t你好。\n乙\t再见。\n", ["甲\t你好。", "乙\t再见。"]),
        (
            "list.txt",
            "1 a b c d e f g h\n2 a b c d e f g i\n",
            ["1 a b c d e f g h", "2 a b c d e f g i"],
        ),
        ("a.tsv", "id\ttext\n1\tA dog. It runs.\n2\tGood.\n", ["A dog.", "It runs.", "Good."]),
        ("a.csv", 'text,label\n"A dog, then",x\n', ["A dog, then"]),
        ("a.jsonl", '{"text": "A dog."}\n', ["A dog."]),
        ("a.tsv", "A\tDET\ndog\tNOUN\n\n北\tX\n京\tX\n", ["A dog", "北京"]),
    ],
)
def test_no_text_of_a_file_is_lost(model, name, text, expected):
    Path(name).write_text(text)
    assert [row["text"] for rows in model.predict(name) for row in rows] == expected


def test_many_predicates_are_decoded_a_few_at_a_time(model, monkeypatch):
    sizes, texts = [], [TEXT] * 5
    expected = model.predict(texts)
    monkeypatch.setattr("torchbucket.recipes.language._roles._MOST_PAIRS", 15)
    model.model.scorer("roles").register_forward_hook(lambda *call: sizes.append(len(call[2])))
    assert (model.predict(texts), sizes) == (expected, [14, 14, 7])


def test_a_labelled_file_keeps_its_words(model, monkeypatch):
    draw = random.Random(0)
    trees = [english(draw) for _ in range(30)]
    Path("in.conllu").write_text(conllu(trees))
    monkeypatch.setattr("torchbucket.recipes.language._files._PIECE", 700)
    (found,) = model.predict("in.conllu")
    assert [row["words"] for row in found] == [[row[0] for row in rows] for rows in trees]
    Path("in.conllu").write_text(text := conllu(trees) + "2\tx\t_\t_\t_\t_\t0\troot\t_\t_\n")
    with pytest.raises(
        tb.DataError, match=f"line {len(text.splitlines())}: expected word number 1"
    ):
        model.predict("in.conllu", "out.jsonl")
    assert not Path("out.jsonl").exists()


def test_the_official_validator_accepts_the_conllu(model, deployed):
    Path("in.txt").write_text(f"{TEXT} {ODD}\n{'the cat ' * 200}", newline="")
    Path("words.txt").write_text("big dog\n")
    run_command("predict", deployed, "in.txt", "out.conllu", "--dictionary", "words.txt")
    lines = Path("out.conllu").read_text().split("\n")
    assert lines[:2] == ["# sent_id = 1", f"# text = {TEXT}"]
    assert lines[3].startswith("2\tbig dog\t_\t")
    cat = (
        "5\tcat\t_\tNOUN\t_\t_\t3\tobj\t2:dep|3:obj\troles=3:I-ARG1|SpaceAfter=No|TokenRange=21:24"
    )
    model.predict(["the dog sees the cat."], "plain.conllu")
    assert Path("plain.conllu").read_text().split("\n")[6] == cat.replace("21:24", "17:20")

    def validate(name):
        program = Path(sys.executable).with_name("udvalidate")
        command = [program, "--lang", "en", "--level", "2", name]
        return subprocess.run(command, capture_output=True, text=True, check=False).stderr

    assert "*** PASSED ***" in validate("out.conllu")
    Path("bad.conllu").write_text("\n".join(lines).replace("SpaceAfter=No|", ""))
    assert "*** FAILED ***" in validate("bad.conllu")


def test_from_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path)
    Path("in.txt").write_text(f"{TEXT} {TEXT}")
    command("train", "english", overrides=(overrides := [*TINY, "epochs=1"]))
    command("predict", "english", "in.txt", "out.jsonl", overrides=overrides)
    assert [list(row["tasks"]) for row in read_rows("out.jsonl")] == [["pos", "parse"]] * 2


def test_onnx_gives_what_pytorch_does(model, deployed, capfd):
    texts = [f"{TEXT} bird", ODD, "the old cat " * 40]
    fast = tb.load_model(deployed, onnx=True)
    with pytest.raises(tb.ConfigError, match="without onnx=True"):
        fast.deploy(deployed)
    for layer in fast.model.encoder.layers.values():
        layer.forward = None
    assert fast.predict(texts[:1]) == model.predict(texts[:1])
    words = [text.split() for text in texts]
    assert (fast(words) - model(words)).abs().max() < 1e-4
    assert "onnxruntime" not in capfd.readouterr().err


def test_memory_does_not_follow_the_file(model, monkeypatch):
    monkeypatch.setattr("torchbucket.recipes.language._files._PIECE", 4096)
    monkeypatch.setattr("torchbucket.recipes.language._documents._POOL", 1)
    monkeypatch.setattr("torchbucket.recipes.language._documents._LONGEST_PARAGRAPH", 800)
    peaks = []
    for count in (200, 2000):
        Path("in.txt").write_text(f"{TEXT} " * count)
        with contextlib.ExitStack() as stack:
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
            model.predict("in.txt", "out.conllu", task="pos")
            peaks.append(tracemalloc.get_traced_memory()[1])
    assert peaks[1] < 1.5 * peaks[0]
