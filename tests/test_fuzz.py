"""Every parser of ours, on damaged input: it works or raises a `tb.Error` that says where."""

import random
import re
import subprocess
import sys

import pytest

import torchbucket as tb
from fuzzing import SEEDS, check, manifest, mutated, record
from support import TESTS

LIMITS = ["-max_total_time=600", "-timeout=10", "-rss_limit_mb=2048", "-max_len=8192", "-seed=1"]


@pytest.mark.parametrize("parser", SEEDS, ids=lambda parser: parser.__name__)
def test_damaged_input(parser, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)  # most of the time otherwise
    (tmp_path / "a.jpg").write_bytes(b"")
    choose = random.Random(0)
    for number in range(120):
        data = mutated(choose.choice(SEEDS[parser]), choose)
        try:
            check(parser, tmp_path / "the-input", data)
        except Exception as error:
            raise AssertionError(f"input {number}: {data[:600]!r}") from error


@pytest.mark.parametrize(
    ("parser", "good", "bad"),
    [
        (manifest, rb'("etags": \{"dtype": "U8", "shape": \[\d+, )\d+', rb"\g<1>1e999"),
        (record, rb'"0.5"', b"9" * 400),
        (record, rb'"size": 1', b'"size": "a"'),
    ],
)
def test_an_impossible_number_is_damage(parser, good, bad, tmp_path):
    seed = next(seed for seed in SEEDS[parser] if re.search(good, seed))
    data = re.sub(good, bad, seed)
    if parser is manifest:
        data = (int.from_bytes(seed[:8], "little") + len(data) - len(seed)).to_bytes(
            8, "little"
        ) + data[8:]
    with pytest.raises(tb.DataError, match="is damaged"):
        parser(tmp_path, data)


@pytest.mark.fuzz
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", [parser.__name__ for parser in SEEDS])
def test_ten_minutes(name, tmp_path):
    command = [sys.executable, TESTS / "fuzzing.py", name, tmp_path, *LIMITS]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    print(re.search(r"#\d+\s+DONE.*", done.stderr)[0])
