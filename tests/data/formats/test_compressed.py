import gzip
import re

import pytest

import torchbucket as tb
from archives import tarred
from corpora import PACKERS, file_of, opened, zstd
from support import make_tree, random_bytes
from torchbucket.data.manifest import _compression

TEXT = "\ufeffone\r\n\r\ntwo 二\r\nthree".encode()


def lines_of(root, files, **options):
    data = tb.ObjectDataset.from_lines(make_tree(root, files), **options)
    return [(item.read().decode(), item.uri.rpartition("/")[2]) for item in data]


@pytest.mark.parametrize("suffix", PACKERS)
def test_members_may_end_anywhere_and_plain_files_may_lie_beside(tmp_path, suffix):
    pack = PACKERS[suffix]
    files = {f"a.{suffix}": pack(TEXT[:15]) + pack(b"") + pack(TEXT[15:]) + bytes(8), "b": b"four"}
    files |= {f"empty.{suffix}": b"", f"none.{suffix}": pack(b"")}
    names = [f"a.{suffix}:{n}" for n in (1, 3, 4)] + ["b:1"]
    assert lines_of(tmp_path, files) == [
        *zip(["one", "two 二", "three", "four"], names, strict=True)
    ]


def test_a_long_zstd_window_after_a_skippable_frame(tmp_path):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    data = b"\x50\x2a\x4d\x18\4\0\0\0abcd" + packer.compress(b"long\n") + packer.flush()
    with pytest.raises(zstd.ZstdError, match="memory"):
        zstd.decompress(data)
    assert lines_of(tmp_path, {"a.zst": data}) == [("long", "a.zst:1")]


def test_another_encoding_a_split_and_a_saved_index(tmp_path):
    files = {"a.gz": gzip.compress("".join(f"行{n}\n" for n in range(50)).encode("gb18030"))}
    data = tb.ObjectDataset.from_lines(make_tree(tmp_path / "d", files), encoding="gb18030")
    (part := data.split(0.5, 0.5)[0]).save_manifest(tmp_path / "index")
    again = [item.read().decode() for item in tb.ObjectDataset.from_manifest(tmp_path / "index")]
    assert again == [f"行{int(item.uri.rpartition(':')[2]) - 1}" for item in part]


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("fault", ["cut", "flipped", "second header"])
def test_damage_names_the_file_and_the_place(tmp_path, suffix, fault):
    options = {"options": {zstd.CompressionParameter.checksum_flag: 1}} if suffix == "zst" else {}
    good = PACKERS[suffix](file_of("jsonl", range(300)), **options)
    flipped = good[:-3] + bytes([good[-3] ^ 1]) + good[-2:]
    data = {"cut": good[:-9], "flipped": flipped, "second header": good + b"?" + good[1:]}[fault]
    with pytest.raises(tb.DataError, match=rf"a\.{suffix} is (cut off|damaged).* [\d,]{{5}}"):
        lines_of(tmp_path, {f"a.{suffix}": data})


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.gz", b"plain", "a.gz is named as if compressed with gzip"),
        ("a.gz", zstd.compress(b"x"), "a.gz is compressed with zstd, so its name must end in .zst"),
        ("a.jsonl", gzip.compress(b"x"), "must end in .gz"),
        ("a.json.gz", gzip.compress(b"[1, 2]"), "is one JSON array"),
        ("a.parquet", file_of("parquet", [1]), "from_parquet"),
    ],
    ids=range(5),
)
def test_a_wrong_suffix_or_kind(tmp_path, name, data, message):
    with pytest.raises(tb.DataError, match=re.escape(message)):
        lines_of(tmp_path, {name: data})


def test_a_bomb_is_refused_early(tmp_path, monkeypatch):
    monkeypatch.setattr(_compression, "_FREE_BYTES", 1 << 20)
    bomb = zstd.compress(b" " * 99 + b"\n" * (64 << 20)) * 10
    with pytest.raises(tb.DataError, match=r"a\.zst looks like a decompression bomb"):
        lines_of(tmp_path, {"a.zst": bomb})


@pytest.mark.parametrize("suffix", ["tar.gz", "tgz", "tar.zst", "tar.bz2", "tar.xz"])
def test_a_compressed_tar_reads_as_the_plain_one(tmp_path, suffix):
    members = [
        (f"{n % 2}/{n}.{kind}", random_bytes(n * 99, n))
        for kind in ("jpg", "cls")
        for n in range(9)
    ]
    plain = tarred(dict(members))
    pack = PACKERS[suffix.rpartition(".")[2].replace("tgz", "gz")]
    make_tree(tmp_path, {"plain/a.tar": plain, f"packed/a.{suffix}": pack(plain)})

    def read(folder):
        def content(sample):
            return [(name, item.read(), item.label) for name, item in sample.items()]

        data = tb.ObjectDataset.from_archive(tmp_path / folder, transform=content)
        shuffled = sorted(sum(tb.Loader(data, 2, shuffle=True, collate_fn=list), []))
        return list(data), data[7], data[2], data.classes, shuffled

    assert read("packed") == read("plain")


def test_a_cut_tar_and_a_changed_one(server, config):
    server.put({"corpus/a.tar.gz": (data := file_of("tar.gz", range(40)))[:-4]})
    with pytest.raises(tb.DataError, match=r"a\.tar\.gz is cut off"):
        opened("tar.gz", config=config)
    server.put({"corpus/a.tar.gz": data})
    dataset = opened("tar.gz", config=config)
    server.put({"corpus/a.tar.gz": data + b"\0"})
    with pytest.raises(tb.ChangedError):
        dataset[0]
