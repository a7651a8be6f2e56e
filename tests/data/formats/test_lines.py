import gzip
import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import torchbucket as tb
from archives import tarred, zipped
from support import FIXTURES, logged, make_tree
from torchbucket.data.formats import _lines
from torchbucket.data.manifest._columns import pack
from torchbucket.data.manifest._manifest import Manifest


def text_of(item):
    return item.read().decode()


def numbers(start, stop):
    return "".join(json.dumps({"n": n}) + "\n" for n in range(start, stop)).encode()


@settings(max_examples=80)
@given(
    lines=st.lists(st.text("a \t\u2028\u0a0d\u0d0a😀", max_size=9), max_size=12),
    encoding=st.sampled_from(["utf-8", "gb18030", "utf-16-le", "utf-16-be"]),
    end=st.sampled_from(["\n", "\r\n", "\r", "\r\r\n"]),
    has_mark=st.booleans(),
    is_ended=st.booleans(),
    chunk=st.sampled_from([8, 10, 64]),
)
def test_lines_as_people_save_them(
    tmp_path_factory, lines, encoding, end, has_mark, is_ended, chunk
):
    lines = ["a", "汉字 text", *lines]
    text = "\ufeff" * (has_mark or "16" in encoding) + end.join(lines) + end * is_ended
    (path := tmp_path_factory.mktemp("lines") / "a.txt").write_bytes(text.encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_lines, "_CHUNK", chunk)
        dataset = tb.ObjectDataset.from_lines(
            path, encoding="gb18030" if "gb" in encoding else "utf-8"
        )
    expected = [(f"{path}:{n}", line) for n, line in enumerate(lines, 1) if line.strip(" \t")]
    assert [(item.uri, text_of(item)) for item in dataset] == expected


@pytest.fixture
def lines(server, config):
    files = {
        "a.jsonl": numbers(0, 900),
        "b.jsonl": numbers(900, 903),
        "c.jsonl": numbers(903, 1000),
    }
    files |= {"empty.jsonl": b"", "_SUCCESS": b"ok"}
    server.put({f"text/{name}": data for name, data in files.items()})
    return tb.ObjectDataset.from_lines("obs://bucket/text", transform=json.load, config=config)


@pytest.mark.parametrize("block_size", [1, 25])
def test_three_files_spread_evenly_over_five_ranks(server, lines, block_size):
    options = {"shuffle": True, "block_size": block_size, "world_size": 5}
    for read in (
        lambda rank: [
            n for batch in tb.Loader(lines, 50, rank=rank, **options) for n in batch["n"].tolist()
        ],
        lambda rank: [line["n"] for line in tb.ObjectStream(lines, rank=rank, **options)],
    ):
        server.take_log()
        shares = list(map(read, range(5)))
        assert list(map(len, shares)) == [200] * 5
        assert sorted(n for share in shares for n in share) == list(range(1000))
        assert block_size == 1 or len(logged(server, "get")) <= 1000 // 25 + 3


def test_reading_in_order_merges_requests_too(server, lines):
    for loader in (lines, DataLoader(tb.ObjectStream(lines), None, num_workers=2)):
        server.take_log()
        assert sorted(line["n"] for line in loader) == list(range(1000))
        assert len(logged(server, "get")) < 25
    assert [line["n"] for line in lines.__getitems__([5, 999, 5, 4])] == [5, 999, 5, 4]


def test_a_stream_in_blocks_resumes_anywhere(lines):
    def stream():
        return tb.ObjectStream(lines, shuffle=True, block_size=7, rank=1, world_size=3)

    whole, states = stream(), []
    seen = [(line, states.append(whole.state_dict()))[0] for line in whole]
    for done in (1, 7, 100, 330):
        (resumed := stream()).load_state_dict(states[done - 1])
        assert list(resumed) == seen[done:]


def test_the_cache_tells_the_lines_of_a_local_file_apart(tmp_path):
    for start in (0, 10):
        (tmp_path / "a.jsonl").write_bytes(numbers(start, start + 3))
        dataset = tb.ObjectDataset.from_lines(tmp_path / "a.jsonl", transform=json.load)
        for _ in range(2):
            cached = tb.CachedDataset(dataset, tmp_path / "cache", min_free_bytes=0)
            assert [line["n"] for line in cached] == [start, start + 1, start + 2]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.txt", "a"),
        ("**/*.txt", "abc"),
        ("v*/*.txt", "b"),
        ("v{0..1}/**/*.txt", "bc"),
        ("{*.txt,v1/**/*,none/*}", "ac"),
        ("{v1,a.txt}", "ca"),
        ("v{0..1}{,/}", "bbcc"),
    ],
)
def test_a_star_stays_within_its_folder(tmp_path, pattern, expected):
    make_tree(tmp_path, {"a.txt": b"a", "v0/b.txt": b"b", "v1/x/c.txt": b"c"})
    assert "".join(tb.ObjectDataset.from_lines(tmp_path / pattern, transform=text_of)) == expected


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("construção", "cp1252"), ("狗", "gbk"), ("表示", "shift_jis"), ("Привет", "koi8-r")],
)
def test_an_encoding_is_never_guessed(tmp_path, monkeypatch, text, encoding):
    monkeypatch.setattr(_lines, "_CHUNK", 16)
    (tmp_path / "a").write_bytes(b"plain text\n\n" * 3 + text.encode(encoding))
    with pytest.raises(tb.DataError, match=r'/a, line 7, is not text in utf-8.*encoding="gb18030"'):
        tb.ObjectDataset.from_lines(tmp_path / "a")
    (tmp_path / "b").write_bytes(text.encode("utf-8-sig"))
    dataset = tb.ObjectDataset.from_lines([tmp_path / "a", tmp_path / "b"], encoding=encoding)
    dataset.save_manifest(tmp_path / "index")
    for found in (dataset, tb.ObjectDataset.from_manifest(tmp_path / "index")):
        assert list(map(text_of, found))[3:] == [text, text]


def test_an_index_of_version_1_keeps_the_encoding_that_it_recorded(server, config, tmp_path):
    server.put({"gbk.txt": "猫和狗\n".encode("gb18030")})
    index = shutil.copy(FIXTURES / "shapes-v1/gb18030.manifest", tmp_path)
    dataset = tb.ObjectDataset.from_lines("s3://bucket/gbk.txt", manifest=index, config=config)
    assert text_of(dataset[0]) == "猫和狗"


def test_another_encoding_is_another_sample_to_the_cache(tmp_path):
    (tmp_path / "a").write_bytes("猫".encode("gbk"))
    for encoding, expected in [("utf-8", "è"), ("cp1252", "Ã¨"), ("gb18030", "猫")]:
        dataset = tb.ObjectDataset.from_lines(tmp_path / "a", transform=text_of, encoding=encoding)
        assert tb.CachedDataset(dataset, tmp_path / "cache", min_free_bytes=0)[0] == expected


@pytest.mark.parametrize("encoding", ["gb-18030x", "rot13", "utf-32", None])
def test_what_is_no_encoding_of_lines(tmp_path, encoding):
    with pytest.raises(tb.ConfigError, match=r"encoding must be|cannot be read in"):
        tb.ObjectDataset.from_lines(tmp_path, encoding=encoding)


def test_lines_that_are_arrays_are_no_json_document(tmp_path):
    make_tree(tmp_path, {"a.json": b'[{"a": 1}]\n[{"a": 2}]\n', "b.jsonl": b'[{"a": 3}]\n'})
    found = tb.ObjectDataset.from_lines(tmp_path, transform=json.load)
    assert list(found) == [[{"a": n}] for n in (1, 2, 3)]


def test_the_manifest_may_lie_among_the_data_but_replaces_no_split(tmp_path):
    make_tree(tmp_path, {"a.txt": b"1\n2"})
    for _ in range(2):
        dataset = tb.ObjectDataset.from_lines(tmp_path, manifest=tmp_path / "index")
        assert len(dataset) == 2
    dataset.split(1, 1)[0].save_manifest(tmp_path / "index")
    with pytest.raises(tb.ConfigError, match="of a split"):
        tb.ObjectDataset.from_lines(tmp_path, manifest=tmp_path / "index")


def test_a_bad_line_is_named_by_file_and_number(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"n": 1}\n\n{"n": \n')
    with pytest.raises(tb.SampleError, match=r"a.jsonl:3: JSONDecodeError"):
        list(tb.ObjectDataset.from_lines(tmp_path / "*.jsonl", transform=json.load))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(b"a\n"), "compressed with gzip, so its name must end in"),
        (zipped({"a": b""}), "use from_archive"),
        (tarred({"a": b""}), "use from_archive"),
        (b" \n\n", "has no samples as lines"),
        (b"a\n" + b"b" * 5000, r"a.txt:2 is longer than"),
        (b'[{"a": 1}, {"a": 2}]\n', "a.txt is one JSON array, not JSON Lines"),
        (b'[{"a": 1},\n {"a": 2}]', "one JSON array"),
        (json.dumps([{"a": 1}] * 900, indent=2).encode("utf-8-sig"), "one JSON array"),
        (json.dumps({"rows": [1]}, indent=2).encode(), "one JSON object"),
        ("a\nb".encode("utf-16-le"), 'pass encoding="utf-16-le"'),
    ],
    ids=[
        "gzip",
        "zip",
        "tar",
        "blank",
        "endless",
        "array",
        "rows",
        "indented",
        "object",
        "unmarked",
    ],
)
def test_what_is_not_lines(tmp_path, monkeypatch, data, message):
    monkeypatch.setattr(_lines, "_CHUNK", 1000)
    monkeypatch.setattr(_lines, "_LONGEST_LINE", 2000)
    with pytest.raises(tb.DataError, match=message):
        tb.ObjectDataset.from_lines(make_tree(tmp_path, {"a.txt": data}))


@pytest.mark.parametrize("pattern", ["{3..1}", "{0..999}{0..999}{a,b}"])
def test_numbers_in_braces_count_upwards_within_a_limit(tmp_path, pattern):
    with pytest.raises(tb.ConfigError, match="must count upwards, to at most 1,000,000"):
        tb.ObjectDataset.from_lines(tmp_path / pattern)


@given(st.lists(st.tuples(st.sampled_from([0, 1, 5, 30_000]), st.sampled_from(["\n", "\r\n"]))))
@settings(max_examples=40, deadline=None)
def test_chunks_give_the_lines_and_the_ids_that_version_1_did(tmp_path_factory, rows):
    rows = [(1, "\n"), *rows, (2, "\n")]
    path = tmp_path_factory.mktemp("lines") / "a"
    path.write_bytes(
        "".join(chr(97 + n % 26) * k + end for n, (k, end) in enumerate(rows)).encode()
    )
    starts = [sum(k + len(end) for k, end in rows[:n]) for n in range(len(rows))]
    kept = [(n, starts[n], k) for n, (k, _) in enumerate(rows) if k]
    lines = tb.ObjectDataset.from_lines(path)
    for chosen in (range(len(kept)), range(len(kept) - 1, -1, -2)):
        part, own = lines._take(np.array(chosen)), [kept[n] for n in chosen]
        expected = [(f"{path}:{n + 1}", bytes([97 + n % 26]) * k) for n, _, k in own]
        assert [(item.uri, item.read()) for item in part] == expected
        assert [part.sample_id(i).split()[2] for i in range(len(own))] == [
            f"{start}-{start + k}" for _, start, k in own
        ]
        zeros, (_, offsets, lengths) = [0] * len(own), zip(*own, strict=True)
        piece = pack(labels=[-1] * len(own), objects=zeros, offsets=offsets, lengths=lengths)
        spelled_out = Manifest.build("", [*lines._manifest.pieces("objects"), piece])
        assert part._manifest.fingerprint == spelled_out.fingerprint


def test_the_index_takes_about_two_bytes_a_line(tmp_path):
    make_tree(tmp_path, {"a": b"a line of some forty or fifty characters\n" * 50_000})
    assert len(tb.ObjectDataset.from_lines(tmp_path / "a", manifest=tmp_path / "m")) == 50_000
    assert (tmp_path / "m").stat().st_size < 2.1 * 50_000
