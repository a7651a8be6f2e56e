import io
import pickle
import zipfile
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import torchbucket as tb
from archives import tarred
from support import MIB, config_for, random_bytes, write
from torchbucket.data.formats._zip_members import Checksum
from torchbucket.testing import Fault

LARGE = random_bytes(MIB) * 17


def zipped(method):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method, compresslevel=0) as archive:
        archive.writestr("a.bin", LARGE)
    return file.getvalue()


@pytest.mark.parametrize(
    ("kind", "method"),
    [("object", "spawn"), *((kind, "fork") for kind in ("object", "tar", "stored", "deflated"))],
)
def test_a_large_item_leaves_a_worker_unread(server, config, kind, method):
    if kind == "object":
        server.put({"a": LARGE})
        dataset = tb.ObjectDataset.from_objects("s3://bucket/a", config=config)
    else:
        server.put(
            {"a": tarred({"a.bin": LARGE}) if kind == "tar" else zipped(8 * (kind != "stored"))}
        )
        dataset = tb.ObjectDataset.from_archive("s3://bucket/a", by_stem=False, config=config)
    for make in (tb.Loader, DataLoader)[: 1 + (method == "fork")]:
        before = tb.counters()
        ((item,),) = make(dataset, 1, num_workers=1, multiprocessing_context=method)
        assert (tb.counters() - before).bytes_received == 0
        assert item.read(100) == LARGE[:100]
        assert ((tb.counters() - before).bytes_received < MIB) == (kind != "deflated")
    pickled = pickle.dumps(item)
    assert config.credentials.secret_access_key.encode() not in pickled
    assert pickle.loads(pickled).read() == item.read() == LARGE[100:]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_large_member_is_checked_when_it_is_read_through(tmp_path, method):
    data = bytearray(zipped(method))
    data[5 * MIB] ^= 1
    write(tmp_path / "a.zip", data)
    dataset = tb.ObjectDataset.from_archive(tmp_path / "a.zip")

    def in_pieces(item):
        item.read(10)
        item.seek(-10, 2)
        item.read()
        item.seek(0)
        while item.read(3 * MIB + 1):
            item.seek(-(item.tell() < item.size), 1)

    def backwards(item):
        for start in reversed(range(0, item.size, 5 * MIB)):
            item.seek(start)
            item.read(5 * MIB)

    def begun_in_a_worker(_):
        begun = tb.ObjectDataset.from_archive(
            tmp_path / "a.zip", transform=lambda i: i.read(4) and i
        )
        next(iter(tb.Loader(begun, 1, num_workers=1)))[0].read()

    for read in (lambda item: item.read(), in_pieces, backwards, begun_in_a_worker, pickle.dumps):
        with pytest.raises(tb.DataError, match=r"a.zip/a.bin is damaged"):
            read(dataset[0])


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 12))), st.booleans())
def test_a_checksum_from_reads_in_any_order(reads, is_damaged):
    data, seen = LARGE[:20], set()
    checksum = Checksum(20, zlib.crc32(data) ^ is_damaged)
    for start, count in reads:
        seen.update(range(20)[start : start + count])
        is_sound = checksum.add(start, memoryview(data)[start : start + count])
        assert is_sound == (len(seen) < 20 or not is_damaged)


def wrapped(item):
    try:
        return item.read()
    except OSError as error:
        raise ValueError("cannot decode") from error


def hidden(item):
    try:
        return item.read()
    except OSError:
        pass
    raise tb.SampleError("cannot decode")


class Wrapper:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        try:
            return self.dataset[index].read()
        except OSError:
            pass
        raise RuntimeError("cannot load")


@pytest.mark.parametrize("transform", [wrapped, hidden, None])
def test_a_stores_failure_is_no_bad_sample_however_it_is_wrapped(server, transform):
    server.put({"d/a": LARGE, "d/b": b"1"})
    config = config_for(server, max_attempts=1)
    dataset = tb.ObjectDataset.from_prefix("s3://bucket/d", transform=transform, config=config)
    server.inject(Fault("error", "get", key="d/a", times=None))
    with pytest.raises(tb.UnavailableError, match="d/a"):
        list(tb.Loader(dataset if transform else Wrapper(dataset), 2, max_bad_samples=5))


def test_a_failure_from_before_the_read_is_not_blamed_for_a_bad_sample(tmp_path):
    write(tmp_path / "a", b"1")
    write(tmp_path / "b", b"not a number")
    dataset = tb.ObjectDataset.from_prefix(tmp_path, transform=lambda item: int(item.read()))
    try:
        raise tb.AccessError("the first choice of data is denied")
    except tb.StoreError:
        with pytest.warns(UserWarning, match="replaced a bad sample"):
            assert next(iter(tb.Loader(dataset, 2, max_bad_samples=1))).tolist() == [1, 1]
