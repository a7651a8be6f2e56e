import gc
import pickle

import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import torchbucket as tb
from samples import number, numbered
from support import FIXTURES, logged, read, run_python, write
from torchbucket.data.manifest._columns import pack
from torchbucket.data.manifest._manifest import Manifest

hex32 = st.binary(min_size=16, max_size=16).map(bytes.hex)
etags = st.one_of(
    hex32,
    hex32.map(str.upper),
    hex32.map("{}-123".format),
    hex32.map("-{}".format),
    st.text("abcXYZ09-_", max_size=40),
)
rows = st.lists(st.tuples(st.text(), st.integers(0, 2**60), etags, st.integers(-1, 1)), min_size=1)


@given(st.lists(rows, min_size=1, max_size=3))
def test_rows_come_back_as_they_went_in(pieces):
    names = ["keys", "sizes", "etags", "labels"]
    packed = [pack(**dict(zip(names, zip(*p, strict=True), strict=True))) for p in pieces]
    manifest = Manifest.parse(bytes(Manifest.build("s3://b/", packed, ["x", "y"]).view), "test")
    found = [
        (manifest.key(row), manifest.sizes[row], manifest.etag(row), manifest.labels[row])
        for row in range(len(manifest))
    ]
    assert found == [row for piece in pieces for row in piece]


def test_any_damage_is_noticed():
    data = (FIXTURES / "manifest-v1").read_bytes()
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(tb.DataError, match="the-file"):
                Manifest.parse(damaged, "the-file")
    with pytest.raises(tb.DataError, match=r"version 3.*upgrade"):
        Manifest.parse(data.replace(b'"version": "1"', b'"version": "3"'), "the-file")


def test_version_1_still_opens(server, config):
    server.put({"pets/cat/1": b"1", "pets/狗/2": b"22"})
    dataset = tb.ObjectDataset.from_manifest(FIXTURES / "manifest-v1", config=config)
    assert [(item.read(), dataset.classes[item.label]) for item in dataset] == [
        (b"1", "cat"),
        (b"22", "狗"),
    ]
    assert safetensors.numpy.load_file(FIXTURES / "manifest-v1")["sizes"].tolist() == [1, 2]


@pytest.mark.parametrize("in_bucket", [True, False])
def test_index_command_then_no_listing(server, config, tmp_path, in_bucket):
    server.put(numbered(20) | {"d/notes.txt": b""})
    uri = "bos://bucket/d/.torchbucket-manifest" if in_bucket else str(tmp_path / "m")
    command = ["-m", "torchbucket", "index", "bos://bucket/d", "--exclude", "*.TXT"]
    output = run_python(command + ([] if in_bucket else ["-o", uri]), server)
    assert output == f"20 samples, 0 classes, 1 skipped\nManifest: {uri}\n"
    server.take_log()
    assert list(tb.ObjectDataset.from_manifest(uri, transform=number, config=config)) == [
        *range(20)
    ]
    assert logged(server, "list") == []


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_large_manifest_reaches_workers_though_its_file_is_replaced(
    server, config, tmp_path, method
):
    server.put(numbered(30_000))
    tb.ObjectDataset.from_prefix("s3://bucket/d", config=config).save_manifest(tmp_path / "m")
    dataset = tb.ObjectDataset.from_manifest(tmp_path / "m", transform=number, config=config)
    assert len(read(tmp_path / "m")) > 1 << 20
    write(tmp_path / "m", b"something else")
    assert pickle.loads(pickle.dumps(dataset))[29_999] == 29_999
    order = [[29_999, 0], [12_345]]
    loader = tb.Loader(
        dataset, batch_order=lambda *_: order, num_workers=1, multiprocessing_context=method
    )
    gc.collect()  # ends the downloads that earlier tests left, which would be counted too
    before = tb.counters()
    assert [batch.tolist() for batch in loader] == order
    used = tb.counters() - before
    assert (used.requests, used.bytes_received) == (3, 11)
    assert used.loader_wait_s > 0
    with pytest.raises(tb.DataError, match="not a manifest"):
        tb.ObjectDataset.from_manifest(tmp_path / "m")
