import io
import os
import pickle
import shutil
import subprocess
import tarfile
import zipfile

import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from typer.testing import CliRunner

import torchbucket as tb
from archives import tarred, zipped
from support import FIXTURES, MIB, TESTS, logged, make_tree, random_bytes, write
from torchbucket.cli._main import app
from torchbucket.testing import Fault

pytestmark = pytest.mark.filterwarnings("ignore:members were grouped", "ignore:the index cannot")
ZIP = shutil.which("zip") or TESTS.parent / ".tools/zip/bin/zip"
PETS = {
    "pets/cat/1.jpg": random_bytes(70_000),
    "pets/cat/empty.jpg": b"",
    f"pets/狗/{'long name ' * 12}.jpg": b"woof" * 5000,
    "pets/notes.txt": b"hello",
}
JUNK = {"pets/.DS_Store": b"x", "__MACOSX/pets/._notes.txt": b"x"}


def members(dataset, archive):
    return {item.key.partition(f"{archive}/")[2]: item.read() for item in dataset}


def contents(sample):
    return {field: item.read() for field, item in sample.items()}


def shards(count, each, size=100):
    """Returns the shards by key, and the samples in them."""
    samples = [{"cls": b"%d" % n, "jpg": random_bytes(size, n)} for n in range(count * each)]
    files = [
        {
            f"{n}.{field}": data
            for n in range(s * each, (s + 1) * each)
            for field, data in samples[n].items()
        }
        for s in range(count)
    ]
    return {f"shards/train-{s:03}.tar": tarred(files[s]) for s in range(count)}, samples


@pytest.mark.parametrize(
    "command",
    [
        [ZIP, "-qr", "a.zip"],
        [ZIP, "-qr0", "a.zip"],
        [ZIP, "-qr", "-fz", "a.zip"],  # zip64
        [ZIP, "-qr", "-fd", "a.zip"],  # sizes after the data, as when writing to a pipe
        ["tar", "--format=gnu", "-cf", "a.tar"],
        ["tar", "--format=pax", "-cf", "a.tar"],
    ],
    ids=["deflated", "stored", "zip64", "streamed", "gnu", "pax"],
)
def test_archives_of_the_usual_programs(server, config, tmp_path, command):
    make_tree(tmp_path, PETS | JUNK)
    subprocess.run([*command, "./pets", "__MACOSX"], cwd=tmp_path, check=True)
    data = (tmp_path / (name := command[-1])).read_bytes()
    assert (b"PK\6\6" in data) == ("-fz" in command)
    server.put({name: data})
    for uri in (f"bos://bucket/{name}", tmp_path / name):
        dataset = tb.ObjectDataset.from_archive(uri, by_stem=False, config=config)
        assert members(dataset, name) == PETS
        assert (dataset.classes, dataset.skipped) == (["cat", "狗"], 2)
        labels = {item.key.rpartition("/")[2][:4]: item.label for item in dataset}
        assert labels == {"1.jp": 0, "empt": 0, "long": 1, "note": None}


def test_shards_give_what_webdataset_reads(backend, tmp_path):
    with webdataset.ShardWriter(f"{tmp_path}/s-%02d.tar", maxcount=4, verbose=0) as writer:
        for n in range(10):
            extra = {"seg.PNG": b"mask"} if n % 2 else {}
            writer.write({"__key__": f"v1.0/{n}", "jpg": random_bytes(999, n), "cls": n, **extra})
    paths = sorted(map(str, tmp_path.glob("*.tar")))
    theirs = webdataset.WebDataset(paths, shardshuffle=False)
    expected = [{k: v for k, v in sample.items() if k[:2] != "__"} for sample in theirs]
    assert len(expected) == 10
    for path in paths:
        with open(path, "rb") as file:
            write(backend.root + os.path.basename(path), file.read(), backend.config)
    listed = [f"{backend.root}s-{n:02}.tar" for n in range(3)]
    for uris in (backend.root, f"{backend.root}s-*.tar", f"{backend.root}s-{{00..02}}.tar", listed):
        dataset = tb.ObjectDataset.from_archive(uris, transform=contents, config=backend.config)
        assert list(dataset) == expected


def test_members_group_even_when_tar_did_not_sort_them(tmp_path):
    files = {"a.jpg": b"1", "b.jpg": b"2", "README": b"", "a.cls": b"3", "__meta__/x.json": b""}
    files |= {"b.cls": (tarfile.LNKTYPE, "a.cls"), "c.jpg": (tarfile.SYMTYPE, "/etc/passwd")}
    write(tmp_path / "a.tar", tarred(files))
    dataset = tb.ObjectDataset.from_archive(tmp_path / "a.tar", transform=contents)
    assert list(dataset) == [{"jpg": b"1", "cls": b"3"}, {"jpg": b"2", "cls": b"3"}]
    assert dataset.skipped == 3


@pytest.mark.parametrize(
    "names",
    [
        [f"leaf{n}.{view}.jpg" for n in range(1, 21) for view in range(1, 6)],
        [f"img.v{n}.jpg" for n in range(100)],
        [f"leaf{n}.{view}.jpg" for n in range(3) for view in "ab"],
        ["St. Bernard.jpg", "Pug.jpg"],
        ["photo.cat.jpg", "picture.dog.jpg"],
        ["v1.0_cat.jpg", "v1.0_cat.txt"],
    ],
)
def test_doubtful_grouping_stops_and_names_both_choices(tmp_path, names):
    write(path := tmp_path / "a.tar", tarred(dict.fromkeys(names, b"1")))
    for _ in range(2):  # the second time from the index
        with pytest.raises(tb.ConfigError, match=rf"by_stem=False.* {len(names)} .*by_stem=True"):
            tb.ObjectDataset.from_archive(path)
    assert len(tb.ObjectDataset.from_archive(path, by_stem=False)) == len(names)
    stems = {name.partition(".")[0] for name in names}
    assert len(tb.ObjectDataset.from_archive(path, by_stem=True)) == len(stems)


@pytest.mark.parametrize(
    ("name", "encoding"), [("Bären", "cp437"), ("狗", "gb18030"), ("ção", "cp1252")]
)
@pytest.mark.parametrize("kind", ["zip", "gnu"])
def test_the_encoding_of_names_is_never_guessed(tmp_path, kind, name, encoding):
    files = {f"{name}/1.jpg": b"1", "cat/2.jpg": b"2"}
    gnu = tarred(files, format=tarfile.GNU_FORMAT, encoding=encoding)
    write(tmp_path / "a", zipped(files, encoding) if kind == "zip" else gnu)
    with pytest.raises(tb.DataError, match=r'/a: the name of .*1.jpg .*encoding="gb18030"'):
        tb.ObjectDataset.from_archive(tmp_path / "a")
    write(tmp_path / "b", zipped(files) if kind == "zip" else tarred(files))  # marked as UTF-8
    dataset = tb.ObjectDataset.from_archive([tmp_path / "a", tmp_path / "b"], encoding=encoding)
    assert dataset.classes == sorted([name, "cat"])


def test_fields_of_one_type_are_no_doubt_if_they_are_words(tmp_path):
    names = [f"{n}.{field}.npy" for n in range(3) for field in ("input", "output")]
    write(tmp_path / "a.tar", tarred(dict.fromkeys(names, b"1")))
    assert len(tb.ObjectDataset.from_archive(tmp_path / "a.tar")) == 3


def test_links_are_cached_apart(tmp_path):
    files = {f"all/cat/c.{n}.jpg": b"1" for n in range(40)} | {"README.md": b""}
    write(
        tmp_path / "a.tar", tarred(files | {"all/dog/d.jpg": (tarfile.LNKTYPE, "all/cat/c.0.jpg")})
    )
    dataset = tb.ObjectDataset.from_archive(
        tmp_path / "a.tar", by_stem=False, classes=["cat", "dog"]
    )
    assert [item.label for item in dataset] == [*[0] * 40, None, 1]
    assert dataset.sample_id(0).split()[0] != dataset.sample_id(41).split()[0]


def test_a_member_that_is_left_out_need_not_be_readable(tmp_path):
    make_tree(tmp_path, {"v1.0/a.zip": bzip2_zip(), "v2.0/a.zip": zipped(PETS)})
    assert len(tb.ObjectDataset.from_archive(tmp_path.glob("v*"), include="*.jpg")) == 3


def test_names_from_windows_and_classes_across_archives(tmp_path):
    write(tmp_path / "1.zip", zipped({"数据\\猫\\一.jpg": b"1", "数据\\猫\\x.txt": b""}, "gbk"))
    write(tmp_path / "2.ZIP", zipped({"数据/狗/二.jpg": b"2"}))
    write(tmp_path / "README.md", b"no archive")
    dataset = tb.ObjectDataset.from_archive(tmp_path, include="*.jpg", encoding="gbk")
    found = [(item.uri, dataset.classes[item.label]) for item in dataset]
    assert found == [
        (f"{tmp_path}/1.zip/数据/猫/一.jpg", "猫"),
        (f"{tmp_path}/2.ZIP/数据/狗/二.jpg", "狗"),
    ]
    alone = tb.ObjectDataset.from_archive(tmp_path / "2.ZIP", classes=dataset.classes[::-1])
    assert alone[0].label == 1


@pytest.mark.parametrize("kind", ["tar", "stored", "deflated"])
def test_large_members_are_read_in_pieces(server, config, kind):
    large = random_bytes(17 * MIB)
    files = {"a.bin": b"before", "b.bin": large, "c.bin": b"after"}
    with zipfile.ZipFile(
        file := io.BytesIO(), "w", 8 * (kind == "deflated"), compresslevel=0
    ) as zip_:
        for name, data in files.items():
            zip_.writestr(name, data)
    server.put({"a": tarred(files) if kind == "tar" else file.getvalue()})
    before = tb.counters()
    dataset = tb.ObjectDataset.from_archive("s3://bucket/a", by_stem=False, config=config)
    item = dataset[1]
    item.seek(-10, os.SEEK_END)
    assert (item.read(), item.size, item.key) == (large[-10:], len(large), "a/b.bin")
    assert ((tb.counters() - before).bytes_received < 4 * MIB) == (kind != "deflated")
    assert members(dataset, "a") == files


def test_blocks_become_few_requests_without_waste(server, config):
    objects, samples = shards(4, 64, 3000)
    server.put(objects)
    dataset = tb.ObjectDataset.from_archive("s3://bucket/shards", transform=contents, config=config)
    stream = tb.ObjectStream(dataset, shuffle=True, block_size=16)
    options = {"num_workers": 2, "collate_fn": list}
    for loader in (
        tb.Loader(dataset, 32, shuffle=True, block_size=16, **options),
        DataLoader(stream, 32, **options),
    ):
        server.take_log()
        before = tb.counters()
        seen = [sample for batch in loader for sample in batch]
        assert seen != samples
        assert sorted(seen, key=lambda sample: int(sample["cls"])) == samples
        assert len(logged(server, "get")) <= 256 // 16 + 4  # a block may span two shards
        assert (tb.counters() - before).bytes_received <= sum(map(len, objects.values()))


def test_resume_split_pickle_and_cache_work_on_members(server, config, tmp_path):
    objects, samples = shards(2, 20)
    server.put(objects)
    dataset = tb.ObjectDataset.from_archive("s3://bucket/shards", config=config)
    cached = tb.CachedDataset(dataset, tmp_path, transform=contents, min_free_bytes=0)
    options = {"shuffle": True, "block_size": 4, "collate_fn": list}
    whole, states = tb.Loader(cached, 6, **options), []
    batches = [(batch, states.append(whole.state_dict()))[0] for batch in whole]
    server.take_log()
    (resumed := tb.Loader(cached, 6, **options)).load_state_dict(states[2])
    assert list(resumed) == batches[3:]
    assert server.take_log() == []
    with pytest.raises(tb.DataError, match="blocks of 4"):
        tb.Loader(cached, 6, shuffle=True).load_state_dict(states[2])
    parts = [pickle.loads(pickle.dumps(part)) for part in dataset.split(0.7, 0.3)]
    found = [contents(sample) for part in parts for sample in part]
    assert sorted(found, key=lambda sample: int(sample["cls"])) == samples


def test_the_index_is_built_once_and_renewed_when_stale(server, config, home, monkeypatch):
    objects, samples = shards(3, 5)
    server.put(objects)

    def scanned(count=15, **options):
        server.take_log()
        dataset = tb.ObjectDataset.from_archive("s3://bucket/shards", config=config, **options)
        assert len(dataset) == count
        return {r.key for r in logged(server, "get")} & set(objects) == set(objects)

    server.configure(latency_s=0.2)
    assert tb.ObjectDataset.from_archive("s3://bucket/shards", config=config).classes == []
    assert max(request.concurrent for request in logged(server, "get")) > 1
    server.configure(latency_s=0)
    assert not scanned()
    assert scanned(30, by_stem=False)
    assert not scanned(manifest="s3://bucket/index")
    shutil.rmtree(home / ".cache")
    assert not scanned(manifest="s3://bucket/index")
    server.put({"shards/train-002.tar": tarred({"x.jpg": b"new"})})
    assert scanned(11, manifest="s3://bucket/index")
    saved = tb.ObjectDataset.from_manifest("s3://bucket/index", transform=contents, config=config)
    assert list(saved) == [*samples[:10], {"jpg": b"new"}]

    with pytest.raises(tb.DataError, match="not a manifest"):
        scanned(manifest="s3://bucket/shards/train-000.tar")
    assert server.get("shards/train-000.tar") == objects["shards/train-000.tar"]
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    assert scanned(11)


def test_index_command(tmp_path):
    make_tree(tmp_path, {"a.zip": zipped(PETS), "a.txt": b"1\n2\n", "gbk.txt": "狗".encode("gbk")})
    write(tmp_path / "a.tar", tarred({"a.1.jpg": b"", "a.2.jpg": b""}))
    for flags, name, count in [
        ("--archives", "a.zip", 4),
        ("--archives --by-stem", "a.tar", 1),
        ("--archives --no-by-stem", "a.tar", 2),
        ("--lines", "a.txt", 2),
        ("--lines --encoding gb18030", "gbk.txt", 1),
    ]:
        arguments = ["index", f"{tmp_path}/{name}", *flags.split(), "-o", f"{tmp_path}/index"]
        assert CliRunner().invoke(app, arguments).stdout.startswith(f"{count} samples")
        assert len(tb.ObjectDataset.from_manifest(tmp_path / "index")) == count


def bzip2_zip():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.txt", b"a")
    return file.getvalue()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.tar.gz": tarred(PETS)}, r"a.tar.gz is named as if compressed with gzip"),
        ({"a.tar": tarred(PETS, "w:xz")}, "compressed with xz"),
        ({"a.tar": tarred(PETS)[:50_000]}, "a.tar is damaged"),
        ({"a.tar": tarred({"a.jpg": b"1", "b.jpg": b"2"})[:1024]}, "breaks off"),
        ({"a.tar": tarred({"a.jpg": b"1"}) * 2}, "more follows its end"),
        ({"a.tar": b""}, "a.tar is damaged"),
        ({"a.zip": zipped(PETS)[:-30]}, "a.zip is damaged"),
        ({"a.zip": bzip2_zip()}, "a.zip/a.txt is compressed with method 12"),
        ({"a.zip": zipped(JUNK)}, "no samples; 2 members"),
        ({"a.zip": zipped(PETS), "b.tar": tarred(PETS)}, "both zip and tar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_archives_are_named(tmp_path, files, message):
    with pytest.raises(tb.DataError, match=message):
        tb.ObjectDataset.from_archive(make_tree(tmp_path, files))


def test_failures_of_the_store_are_not_taken_for_damage(server, config):
    server.put({"a.zip": zipped({"a.bin": random_bytes(MIB)}), "s-0.tar": tarred(PETS)})
    with pytest.raises(tb.NotFoundError, match=r"no file or folder .*s-1.tar"):
        tb.ObjectDataset.from_archive("s3://bucket/s-{0..2}.tar", config=config)
    dataset = tb.ObjectDataset.from_archive("s3://bucket/s-0.tar", config=config)
    server.put({"s-0.tar": tarred(JUNK | PETS)})
    with pytest.raises(tb.ChangedError, match=r"s-0.tar"):
        dataset[0]
    server.inject(Fault("error", "get", after=1, times=None))
    impatient = tb.StoreConfig(
        endpoint=config.endpoint, credentials=config.credentials, max_attempts=1
    )
    with pytest.raises(tb.UnavailableError):
        tb.ObjectDataset.from_archive("s3://bucket/a.zip", config=impatient)


@settings(max_examples=150)
@given(st.sampled_from(["zip", "tar"]), st.integers(0, 4000), st.integers(1, 255))
def test_a_damaged_archive_gives_right_bytes_or_an_error(tmp_path_factory, kind, at, flip):
    files = {"a.txt": b"abc" * 20, "b.txt": b"", "c.txt": random_bytes(30)}
    data = bytearray(zipped(files) if kind == "zip" else tarred(files, format=tarfile.GNU_FORMAT))
    # A tar file has checksums for its headers alone.
    data[at % len(data) if kind == "zip" else 1024 + at % 1024] ^= flip
    (path := tmp_path_factory.mktemp("damaged") / f"a.{kind}").write_bytes(data)
    try:
        found = [
            item.read() for item in tb.ObjectDataset.from_archive(path, by_stem=False, hidden=True)
        ]
    except tb.DataError:
        return
    assert found == list(files.values())


@pytest.mark.parametrize("shape", ["zip", "tar", "lines", "pairs", "table"])
def test_version_1_still_opens(server, config, shape):
    folder = FIXTURES / "shapes-v1"
    server.put({f"d/{path.name}": path.read_bytes() for path in (folder / "d").iterdir()})
    dataset = tb.ObjectDataset.from_manifest(folder / f"{shape}.manifest", config=config)
    sample = dataset[-1]
    if isinstance(sample, dict):
        found = {k: v.read() if isinstance(v, tb.Item) else v for k, v in sample.items()}
    else:
        found = sample.uri, sample.read(), sample.label
    assert (found, dataset.orphans) == {
        "zip": (("s3://bucket/d/a.zip/dog/2.jpg", b"22" * 9, 1), []),
        "tar": ({"jpg": b"22", "cls": b"1"}, []),
        "lines": (("s3://bucket/d/lines.text:3", "狗".encode(), None), []),
        "pairs": ({"image": b"1", "caption": b"one"}, ["2.jpg"]),
        "table": ({"path": b"22", "kind": 1, "note": "狗"}, []),
    }[shape]
