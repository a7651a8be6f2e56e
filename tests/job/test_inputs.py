import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest

import torchbucket as tb
from archives import tarred, zipped
from support import environment_for, logged, make_tree, random_bytes, script, started, tree_of
from torchbucket.job import _machine

FILES = {"训练/猫.txt": b"cat", "labels.csv": b"1"}
LINK, HARD = tarfile.SYMTYPE, tarfile.LNKTYPE


@pytest.fixture(autouse=True)
def _keys(server, monkeypatch):
    monkeypatch.setattr(os, "environ", environment_for(server))


def prepare(*argv, **options):
    """As in a new process."""
    while _machine._joined:
        os.close(_machine._joined.popitem()[1])
    return tb.prepare(argv=argv, **options)


def test_on_a_laptop(tmp_path):
    job = prepare("--epochs", "3", "--model_url", "https://example.org/w.pt")
    paths = [job.dataset_path, job.pretrain_model_path, job.output_path]
    assert paths == [f"{tmp_path}/cwd/{name}" for name in ("dataset", "pretrainmodel", "output")]
    assert all(map(os.path.isdir, [*paths, job.code_path]))
    job.upload()
    job = prepare(f"--data_url={make_tree(tmp_path / 'mine', FILES)}/", output="runs/1")
    assert (job.dataset_path, job.output_path) == (f"{tmp_path}/mine", f"{tmp_path}/cwd/runs/1")
    with pytest.raises(tb.NotFoundError, match="missing"):
        prepare(data="missing")


def test_modelarts_flags(server):
    server.put({f"d/{name}": data for name, data in FILES.items()} | {"w.pth.tar": zipped(FILES)})
    os.environ["MA_JOB_DIR"] = "/nowhere"
    del os.environ["AWS_ACCESS_KEY_ID"]  # here s3:// means OBS
    for slash in ("", "/"):
        job = prepare(
            "--data_url", f"s3://bucket/d{slash}", "--x", "--ckpt_url=obs://bucket/w.pth.tar"
        )
        assert tree_of(job.dataset_path) == FILES
        assert os.listdir(job.pretrain_model_path) == ["w.pth.tar"]
    assert len(logged(server, "get")) == 3


@pytest.mark.parametrize("how", ["c2net", "openi", "flag"])
def test_openis_lists(server, tmp_path, how):
    server.put(
        {"0a/mnist.zip": zipped(FILES), "0b/uuid": tarred(FILES, "w:gz"), "0c/x": b"1", "m/w": b"2"}
    )
    names = {"0a/mnist.zip": "mnist.zip", "0b/uuid": "more.tar.gz", "0c/": "plain"}
    listed = json.dumps(
        [{"dataset_url": f"s3://bucket/{k}", "dataset_name": n} for k, n in names.items()]
    )
    models = json.dumps([{"model_url": "obs://bucket/m", "model_name": "resnet"}])
    variables = {"DATASET_URL": listed, "PRETRAIN_MODEL_URL": models, "OUTPUT_URL": ""}
    if how == "c2net":
        os.environ |= variables | {
            "DATA_DOWNLOAD_METHOD": "MOXING",
            "LOCAL_DATASET_PATH": f"{tmp_path}/d/",
        }
    elif how == "openi":
        os.environ |= variables | {"MOXING_REQUIRED": "true", "DATASET_PATH": f"{tmp_path}/d"}
    job = prepare(*["--multi_data_url", f"'{listed}'", "--pretrain_url", models] * (how == "flag"))
    expected = {
        f"{stem}/{name}": data for stem in ("mnist", "more") for name, data in FILES.items()
    }
    assert tree_of(job.dataset_path) == expected | {"plain/x": b"1"}
    assert tree_of(job.pretrain_model_path) == {"resnet/w": b"2"}
    assert (job.dataset_path == f"{tmp_path}/d") == (how != "flag")


def test_mounted_archives_and_code(server, tmp_path):
    make_tree(tmp_path / "d", {"set.zip": zipped(FILES), "notes.txt": b""})
    os.environ |= {
        "DATA_DOWNLOAD_METHOD": "MOUNT",
        "LOCAL_DATASET_PATH": f"{tmp_path}/d",
        "DATASET_URL": "?",
    }
    assert sorted(os.listdir(prepare().dataset_path)) == ["notes.txt", "set.zip"]
    os.environ["DATASET_NEED_UNZIP"] = "true"
    assert tree_of(f"{prepare().dataset_path}/set") == FILES
    server.put({"master.zip": zipped({"repo/train.py": b"pass"})})
    os.environ |= {
        "DATA_DOWNLOAD_METHOD": "MOXING",
        "DATASET_URL": "[]",
        "CODE_URL": "s3://bucket/master.zip",
    }
    assert tree_of(prepare().code_path) == {"repo/train.py": b"pass"}


@pytest.mark.parametrize(
    "text",
    [
        "[{]",
        '[{"dataset_name": "a"}]',
        "[1]",
        '[{"dataset_url": "s3://b/k", "dataset_name": "../x"}]',
    ],
)
def test_a_wrong_list_is_named(text):
    with pytest.raises(tb.ConfigError, match="--multi_data_url"):
        prepare("--multi_data_url", text)


WITH_BACKSLASHES = {name.replace("/", "\\"): data for name, data in FILES.items()}


@pytest.mark.parametrize(
    ("name", "data", "encoding"),
    [
        ("a.zip", zipped(FILES | {"__MACOSX/._labels.csv": b""}), None),
        ("a.zip", zipped(FILES), "gb18030"),  # marked as UTF-8
        ("a.ZIP", zipped(WITH_BACKSLASHES, "gbk"), "gb18030"),
        ("a.zip", zipped(FILES, "utf-8"), None),
        ("a.tar", tarred({f"./{name}": data for name, data in FILES.items()}), None),
        ("a.tgz", tarred(FILES, "w:gz", encoding="gbk", format=tarfile.GNU_FORMAT), "GBK"),
        ("a.tar.gz", tarred(FILES), None),  # as a browser leaves it
        ("a.tar.xz", tarred(FILES, "w:xz"), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_archives_as_people_make_them(server, name, data, encoding):
    server.put({name: data})
    assert tree_of(prepare(data=f"s3://bucket/{name}", encoding=encoding).dataset_path) == FILES
    assert tree_of(prepare(data={"raw": f"s3://bucket/{name}"}, unpack=False).dataset_path) == {
        f"raw/{name}": data
    }


def test_names_are_never_guessed_and_another_encoding_unpacks_again(server):
    server.put({"a.zip": zipped({"Bären/1.jpg": b"1"}, "cp437"), "b.zip": zipped({"b": b"2"})})
    data = {name: f"s3://bucket/{name}.zip" for name in "ba"}
    with pytest.raises(tb.DataError, match=r"s3://bucket/a\.zip.*ren/1\.jpg.*--encoding gb18030"):
        prepare(data=data)
    server.take_log()
    for encoding, name in [("gb18030", "B剅en"), ("cp437", "Bären"), ("IBM437", "Bären")]:
        folder = prepare(data=data, encoding=encoding).dataset_path
        assert (tree_of(folder), os.listdir(f"{folder}/a")) == (
            {f"a/{name}/1.jpg": b"1", "b/b": b"2"},
            [name],
        )
    assert [request.key for request in logged(server, "get")] == ["a.zip"]
    with pytest.raises(tb.ConfigError, match="not 'chinese windows'"):
        prepare(data=data, encoding="chinese windows")


def test_an_archive_is_ready_only_when_whole_and_only_that_version(server):
    server.put({"a.tar": tarred({"a": b"1", "b": b"2"})[:1024]})
    with pytest.raises(tb.DataError, match="breaks off"):
        prepare(data="s3://bucket/a.tar")
    for files, gets in [(FILES, 2), (FILES, 0), ({"new": b"1"}, 1)]:
        server.put({"a.tar": tarred(files)})
        folder = prepare(data="s3://bucket/a.tar").dataset_path
        assert tree_of(folder) == files
        assert len(logged(server, "get")) == gets
    shutil.rmtree(folder)
    assert tree_of(prepare(data="s3://bucket/a.tar").dataset_path) == {"new": b"1"}


def test_links_that_stay_inside(tmp_path):
    files = {"d/soft": (LINK, "../a"), "a": b"1", "hard": (HARD, "a")}
    job = prepare(data=make_tree(tmp_path, {"a.tar": tarred(files)}) / "a.tar")
    assert tree_of(job.dataset_path) == dict.fromkeys(files, b"1")


GZIPPED = tarred({"a": random_bytes(50_000)}, "w:gz")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (zipped({"../../../up": b""}), "outside the destination"),
        (zipped({"..\\..\\..\\up": b""}, "gbk"), "outside the destination"),
        (tarred({"/up": b""}), "outside the destination"),
        (tarred({"out": (LINK, "../../.."), "out/up": b""}), "leads outside"),
        (tarred({"a": (LINK, "b/.."), "b": (LINK, ".")}), "leads outside"),
        (tarred({"hard": (HARD, "../../../a.zip")}), "leads outside"),
        (tarred({"pipe": (tarfile.FIFOTYPE, "")}), "device or a pipe"),
        (zipped({"a": b"", "a/b": b""}), "both a file and a folder"),
        (zipped({"zeros": bytes(3_000_000)}), "raise max_expansion"),
        (zipped(FILES)[:-30], "damaged"),
        (GZIPPED[:30_000] + bytes([GZIPPED[30_000] ^ 1]) + GZIPPED[30_001:], "CRC"),
        (b"<html>Sign in</html>", "no archive"),
        (b"", "no archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_archives(tmp_path, monkeypatch, data, message):
    monkeypatch.setattr("torchbucket.job._archives._LEAST_LIMIT", 1 << 20)
    for _ in range(2):
        with pytest.raises(tb.Error, match=message):
            prepare(data=make_tree(tmp_path, {"a.zip": data}) / "a.zip")
    assert sorted(os.listdir(tmp_path)) == ["a.zip", "cwd", "tmp"]
    assert not any(path.is_symlink() for path in Path().rglob("*"))


def test_one_process_stages_and_the_others_wait(server):
    server.put({f"d/{number}": b"x" for number in range(50)} | {"a.zip": zipped(FILES)})
    server.configure(latency_s=0.2)
    command = script("""
        import os, torchbucket as tb
        job = tb.prepare(data="s3://bucket/d", pretrained="s3://bucket/a.zip")
        print("FOUND", len(os.listdir(job.dataset_path)), len(os.listdir(job.pretrain_model_path)))
    """)
    with (
        started(command, server) as a,
        started(command, server) as b,
        started(command, server) as c,
    ):
        assert all("FOUND 50 2" in process.communicate()[0] for process in (a, b, c))
    assert len(logged(server, "get")) == 51
