"""Files as people save them."""

import re
from pathlib import Path

import pytest

import torchbucket as tb
from recipes.language.sentences import read_rows, run_command
from support import config_for, logged, make_tree
from torchbucket.recipes import Project
from torchbucket.recipes.config._reading import parse_config
from torchbucket.testing import Fault

TREE = """\
# text = 我's #1
1-2\t我's\t_\t_\t_\t_\t_\t_\t_\t_
1\t我\t_\tPRON\tPN\t_\t2\tnsubj\t_\t_
2\t's\t_\tAUX\tVC\t_\t0\troot\t_\t_
2.1\tis\t_\tAUX\t_\t_\t_\t_\t0:root\t_
3\t#\t_\tSYM\tPU\t_\t2\tobj\t_\t_

1\t_\t_\tSYM\tPU\t_\t0\troot\t_\t_

"""
COLUMNS = "# sent_id = 1\n#\tO\n小明\tB-PER\n1\tO\n\n#tag\tO\n#\tO\n\n"
CONFIG = "output = 'run'\nnum_workers = 0\n[tasks.t]\nrecipe = '{recipe}'\ntrain = '{train}'"
SAVED = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "no final line": lambda text: text.rstrip().encode(),
    "spaces": lambda text: text.replace("\t", "  ").encode(),
    "trailing blanks": lambda text: text.replace("\n", " \t\n").encode(),
    "wide separators": lambda text: ("\n" + text.replace("\n\n", "\n\u3000\n\n")).encode(),
    "documents": lambda text: f"-DOCSTART- -X- -X- O\n\n{text}".encode(),
    "joined with boms": lambda text: text.replace("\n\n", "\n\n\ufeff", 1).encode("utf-8-sig"),
}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def project_of(recipe, *overrides, train="data.txt", store=None):
    text = CONFIG.format(recipe=recipe, train=train)
    tiny = "model.args={embedding_size=2, hidden_size=2, layers=1}"
    return Project(parse_config(text, "c.toml", [tiny, *overrides]), store)


def read(recipe, data, *overrides):
    Path("data.txt").write_bytes(data if isinstance(data, bytes) else data.encode())
    train = project_of(recipe, *overrides).executor.tasks[0].train
    return [(" ".join(s.tokens), " ".join(s.tags), *s.heads) for s in train]


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_however_a_file_is_saved(save):
    assert read("dependency-parsing", save(TREE)) == [
        ("我 's #", "nsubj root obj", 2, 0, 2),
        ("_", "root", 0),
    ]
    assert read("named-entities", save(COLUMNS)) == [("# 小明 1", "O S-PER O"), ("#tag #", "O O")]


def test_the_encoding_is_a_key_an_argument_and_a_flag():
    data, expected = COLUMNS.encode("gb18030"), read("named-entities", COLUMNS)
    with pytest.raises(tb.DataError, match=r'data.txt, line 3, .*encoding="gb18030"'):
        read("named-entities", data)
    for keys in (["encoding=gb18030"], ["encoding=cp1252", "tasks.t.encoding=gbk"]):
        assert read("named-entities", data, *keys) == expected
    Path("c.toml").write_text(CONFIG.format(recipe="tagging", train="data.txt"))
    for verb in ("check", "train", "deploy"):
        run_command(verb, "c.toml", "--encoding", "gb18030")
    run_command("predict", "run/deployed", "data.txt", "out.jsonl", "--encoding", "gb18030")
    assert read_rows("out.jsonl")[0]["words"] == ["#", "小明", "1"]
    with pytest.raises(tb.DataError, match="line 3"):
        tb.load_model("run/deployed").predict("data.txt")


def test_quotes_are_words_unless_a_spreadsheet_added_them():
    text = '"\tA\n""""\t"B"\n"1,000"\tC\n""\tD\n'
    assert read("tagging", text) == [('" " 1,000 ""', "A B C D")]


@pytest.mark.parametrize("between", ["\t", " "])
def test_a_space_can_be_a_token(between):
    rows = [("N", "B-LOC"), (" ", "I-LOC"), ("Y", "I-LOC"), (" ", "O"), ("好", "O")]
    text = "".join(f"{word}{between}{tag}\n" for word, tag in rows)
    assert read("named-entities", text) == [("N   Y   好", "B-LOC I-LOC E-LOC O O")]
    project = project_of("named-entities", "epochs=40", "optimizer.lr=0.1", "model.args.dropout=0")
    project.executor.train()
    (found,) = project.executor.predict(project.read_inputs(["N Y 好"], None))
    assert [entity["text"] for entity in found["entities"]] == ["N Y"]


@pytest.mark.parametrize("plain_sentences", [0, 40], ids=["often", "rarely"])
def test_a_segmenter_predicts_words_that_have_spaces(plain_sentences):
    sentences = [["học sinh", "đi", "học", "."]] * 2 + [["đi", "học", "."]] * plain_sentences
    rows = ("".join(f"{n}\t{word}\tX\n" for n, word in enumerate(s, 1)) for s in sentences)
    Path("data.txt").write_text("\n".join(rows))
    sizes = "model.args={embedding_size=8, hidden_size=8, layers=1, dropout=0}"
    project = project_of("word-segmentation", "epochs=60", "optimizer.lr=0.05", sizes)
    project.executor.train()
    model = tb.load_model(project.executor.deploy())
    assert model.predict(["học sinh đi học."]) == [{"words": sentences[0]}]
    assert model.description["tasks"]["t"]["joins"] == (["học sinh"] if plain_sentences else "any")


def test_columns_are_found_or_chosen():
    assert read("tagging", TREE.replace("\t_\t_\n", "\n").replace("0:root", "")) == read(
        "tagging", TREE
    )
    assert read("tagging", TREE)[0] == ("我 's #", "PRON AUX SYM")
    assert read("tagging", TREE, "tasks.t.tag_column=5")[0][1] == "PN VC PU"
    conll_2003 = "New NNP B-NP I-LOC\nYork NNP I-NP I-LOC\n2 CD B-NP O\n"
    assert read("named-entities", conll_2003) == [("New York 2", "B-LOC E-LOC O")]
    assert read("tagging", conll_2003, "tasks.t.tag_column=2") == [("New York 2", "NNP NNP CD")]
    swapped = ["tasks.t.word_column=2", "tasks.t.tag_column=1"]
    assert read("tagging", "X ab\nY cd\n", *swapped) == [("ab cd", "X Y")]
    universal = "# text = 北京好\n1\t北京\tB-LOC\t-\tsomeone\n2\t好\tO\t-\t-\n"
    by_character = read("named-entities", universal, "tasks.t.unit=character")
    assert by_character == [("北 京 好", "B-LOC E-LOC O")]


@pytest.mark.parametrize(
    "text",
    [
        "天安门  在 北京\n好\n",
        "天安门\u3000在\u3000北京\n好",
        "1\t天安门\tO\n2\t在\tO\n3\t北京\tO\n\n1\t好\tO\n",
        "天安门 ns\n在 p\n北京 ns\n\n好 a\n",
        "天 B\n安 M\n门 E\n在 S\n北 B\n京 E\n\n好 S\n",
        "天\tB\n安\tI\n门\tI\n在\tB\n北\tB\n京\tI\n\n好\tB\n",
        "天 B-CWS\n安 M-CWS\n门 E-CWS\n在 S-CWS\n北 B-CWS\n京 E-CWS\n\n好 S-CWS\n",
    ],
)
def test_every_way_to_write_a_segmentation(text):
    assert read("word-segmentation", text) == [("天 安 门 在 北 京", "B I E S B E"), ("好", "S")]


@pytest.mark.parametrize(
    ("recipe", "text", "message"),
    [
        ("tagging", TREE.replace("\tPN", ""), "line 3: expected 10 columns like the other lines"),
        ("tagging", TREE.replace("\n\n", "\n", 1), "line 7: .* is a blank line missing"),
        ("tagging", TREE.replace("PRON", "_"), "line 3: expected a tag in column 4"),
        ("tagging", TREE.replace("\n3", "\n?").replace("\n2\t", "\n*\t"), "line 4: .* number 2"),
        ("tagging", "a X\nb\nc Y\n", "line 2: expected 2 columns"),
        ("tagging", "a\nb\n", "line 1: expected a tag in column 2"),
        ("tagging", "a\tX\n\tY\n", "line 2: expected a word in column 1"),
        ("named-entities", "a O\n\nb 0\n", "line 3: expected a tag such as O or B-PER, found '0'"),
        ("dependency-parsing", TREE.replace("2\tobj", "4\tobj"), "line 6: .* from 0 to 3"),
        ("dependency-parsing", TREE.replace("2\tobj", "_\tobj"), "line 6: .* found '_'"),
        ("dependency-parsing", TREE.replace("0\troot", "1\troot", 1), "line 3: .* cycle"),
        ("word-segmentation", "天\tB\n安\tN\n门\tE\n", "line 2: .* found 'N'"),
        ("dependency-parsing", COLUMNS, "line 2: parsing needs CoNLL-U"),
    ],
)
def test_a_bad_line_is_named(recipe, text, message):
    with pytest.raises(tb.DataError, match=rf"data\.txt, {message}"):
        read(recipe, text)


def test_the_bad_lines_of_all_files_are_named_together():
    make_tree("d", {f"{n:02}.txt": b"a X\nb Y\nc\n" for n in range(12)})
    with pytest.raises(tb.DataError) as caught:
        project_of("tagging", train="d")
    assert re.findall(r"(\d+)\.txt, line 3", str(caught.value)) == [f"{n:02}" for n in range(10)]
    assert str(caught.value).endswith("and 2 more")


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "has no sentences"), (b"a O\nb O\n", "has no label but 'O'"), (b"\xff\xff", "not text")],
)
def test_files_with_nothing_to_learn(data, message):
    with pytest.raises(tb.DataError, match=message):
        read("named-entities", data)


def test_characters_without_word_tags_are_no_segmentation():
    with pytest.raises(tb.DataError, match="has no label but 'S'"):
        read("word-segmentation", "北\tB-LOC\n京\tI-LOC\n好\tO\n")


def test_a_file_a_folder_a_pattern_or_a_list(server):
    files = {f"d/{name}.txt": f"{name} X\n. Y\n".encode() for name in ("a1", "a2", "sub/b")}
    server.put(files | {"d/README": b"About", "d/LICENSE.txt": b"Terms", "d_old/c.txt": b"c X"})

    def first_words(train):
        whole = project_of("tagging", f"tasks.t.train={train}", "data=s3://bucket", store=store)
        return [sentence.tokens[0] for sentence in whole.executor.tasks[0].train]

    store = config_for(server)
    assert first_words("d") == first_words("bos://bucket/d/") == ["a1", "a2", "sub/b"]
    assert first_words("d/a*.txt") == ["a1", "a2"]
    assert first_words("['d/sub', 'd/a1.txt']") == ["sub/b", "a1"]
    with pytest.raises(tb.NotFoundError, match="s3://bucket/e"):
        first_words("e")
    with pytest.raises(tb.NotFoundError, match=r"nothing matches s3://bucket/d/\*\.conllu"):
        first_words("d/*.conllu")


def test_many_files_are_fetched_at_once(server):
    """One at a time, no other file would be asked for until the first had come."""
    server.put({f"d/{n}.txt": b"a X\nb Y\n" for n in range(24)})
    server.inject(Fault("error", "get", key="d/0.txt", times=2))
    whole = project_of("tagging", train="s3://bucket/d/", store=config_for(server))
    assert len(whole.executor.tasks[0].train) == 24
    assert {request.key for request in logged(server, "get")[:3]} != {"d/0.txt"}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "# one\ntwo words\n\n", ["# one", "two words"]),
        ("a.txt", "Dogs bark\nCats sleep\n", ["Dogs bark", "Cats sleep"]),
        ("a.txt", "Dogs bark\nCats sleep\n\nSo it\n", ["Dogs bark", "Cats sleep", "So it"]),
        ("a.txt", "one\ntwo\n", ["one", "two"]),
        ("a.txt", "one\u2028two\n", ["one\u2028two"]),
        ("a.conll", "one\ntwo\n\nthree", [["one", "two"], ["three"]]),
        ("a.txt", "one X\ntwo Y", [["one", "two"]]),
        ("a.txt", "one Q\ntwo R\n\n", [["one", "two"]]),
        ("a.txt", re.sub("PRON|AUX|SYM", "_", TREE), [["我", "'s", "#"], ["_"]]),
    ],
)
def test_inputs_are_told_apart(name, text, expected):
    make_tree(".", {"data.txt": b"ab X\ncd Y\n", name: text.encode()})
    inputs = project_of("tagging").read_inputs(name, None)
    assert [sentence.text or sentence.tokens for sentence in inputs] == expected
