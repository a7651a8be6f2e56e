import gc

import pytest
import torch
import torchvision
from torch.utils.data import DataLoader, Subset

import torchbucket as tb
from samples import number, numbered
from support import KEYS, MIB, logged, random_bytes, script, started, write
from torchbucket.compat.bostorchconnector import (
    BosCheckpoint,
    BosClientConfig,
    BosException,
    BosIterableDataset,
    BosMapDataset,
    BosReader,
    BosWriter,
)
from torchbucket.compat.LMDataset import LMDataset

CREDENTIALS = f"[Defaults]\nAk= {KEYS.access_key_id}\nSk= {KEYS.secret_access_key}\n".encode()


@pytest.fixture(autouse=True)
def _credentials(home):
    write(home / ".baidubce/credentials", CREDENTIALS)


def test_prefix_is_a_plain_string_and_keeps_everything(server):
    keys = ["train/c00/", "train/c00/.hidden", "train/c001.jpg"]
    server.put({key: key.encode() for key in [*keys, "train/c01.jpg"]})
    dataset = BosMapDataset.from_prefix("bos://bucket/train/c00", endpoint=server.endpoint)
    assert (len(dataset), dataset.endpoint) == (3, server.endpoint)
    assert [(r.bucket, r.key, r.read().decode()) for r in dataset] == [
        ("bucket", k, k) for k in keys
    ]
    assert len(BosMapDataset.from_prefix("bos://bucket/none", endpoint=server.endpoint)) == 0


@pytest.mark.parametrize("size", [10, 5 * MIB])
def test_reader(server, size):
    data = random_bytes(size)
    server.put({"k": data})
    reader = BosMapDataset.from_objects("bos://bucket/k", endpoint=server.endpoint)[0]
    assert isinstance(reader, BosReader)
    reader.prefetch()
    assert (reader.seek(-4, 2), reader.readinto(buffer := bytearray(9))) == (size - 4, 4)
    assert (buffer[:4], reader.tell()) == (data[-4:], size)


def test_map_batches_are_concurrent_and_readers_cross_from_workers(server):
    server.put(numbered(16))
    dataset = BosMapDataset.from_prefix("bos://bucket/d", endpoint=server.endpoint)
    server.configure(latency_s=0.3)
    (batch,) = DataLoader(dataset, 16, num_workers=1, collate_fn=list)
    assert list(map(number, batch)) == list(range(16))
    assert max(request.concurrent for request in logged(server, "get")) > 8


@pytest.mark.parametrize(("sharding", "copies"), [({}, 1), ({"enable_sharding": False}, 2)])
def test_iterable_sharding(server, sharding, copies, monkeypatch):
    monkeypatch.setenv("RANK", "1")  # which counts only inside a process group
    monkeypatch.setenv("WORLD_SIZE", "2")
    server.put(objects := numbered(10))
    dataset = BosIterableDataset.from_objects(
        (f"bos://bucket/{key}" for key in objects),
        endpoint=server.endpoint,
        transform=number,
        **sharding,
    )
    assert sorted(DataLoader(dataset, None, num_workers=2)) == sorted([*range(10)] * copies)


def test_resnet_round_trips_and_a_failed_write_keeps_it(server, tmp_path, home):
    (home / ".baidubce/credentials").rename(tmp_path / "keys")
    settings = BosClientConfig(log_level=1, log_path="unused", prefect_limit_mb=4)
    settings.credentials_path, settings.part_size = str(tmp_path / "keys"), 6 * MIB
    checkpoint = BosCheckpoint(server.endpoint, settings)
    state = torchvision.models.resnet18().state_dict()
    with checkpoint.writer("bos://bucket/model.pt") as writer:
        assert isinstance(writer, BosWriter)
        torch.save(state, writer)
    (first,) = (part for part in logged(server, "put_part") if part.query["partNumber"] == "1")
    assert first.headers["content-length"] == str(6 * MIB)
    with pytest.raises(AttributeError), checkpoint.writer("bos://bucket/model.pt") as writer:
        torch.save(lambda: None, writer)
    with checkpoint.reader("bos://bucket/model.pt") as reader:
        torch.testing.assert_close(torch.load(reader), state, rtol=0, atol=0)


def test_a_writer_without_with_is_closed_unless_the_save_fails(server):
    checkpoint, uri = BosCheckpoint(server.endpoint), "bos://bucket/model.pt"
    torch.save(1, checkpoint.writer(uri))
    with pytest.raises(AttributeError):
        torch.save(lambda: None, checkpoint.writer(uri))
    gc.collect()
    assert torch.load(checkpoint.reader(uri)) == 1
    source = """
        import sys, torchbucket as tb
        from torchbucket.compat._connector_files import ObjectWriter
        kept = ObjectWriter(tb.open("bos://bucket/large", "wb"))
        kept.write(bytes(int(sys.argv[1]) << 20))
        assert sys.argv[1] == "20"
    """
    for size in ("20", "21"):
        with started([*script(source), size], server) as process:
            process.wait(60)
        assert (len(server.get("large")), server.uploads()) == (20 * MIB, [])


class UsersOwnWrapper:
    """Like the LMDataset.py that people keep in their projects."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return -self.dataset[index]

    def __getattr__(self, name):
        return self._forward(name)

    def _forward(self, name):
        return getattr(self.dataset, name)


def test_a_wrapper_that_forwards_attributes_keeps_its_transform(server, config, tmp_path):
    server.put(numbered(4))
    connector = BosMapDataset.from_prefix(
        "bos://bucket/d", endpoint=server.endpoint, transform=number
    )
    own = tb.ObjectDataset.from_prefix("bos://bucket/d", transform=number, config=config)
    for dataset in (
        connector,
        own,
        own + own,
        tb.CachedDataset(own, tmp_path),
        LMDataset(own, tmp_path, "a"),
    ):
        assert dataset.__getitems__([1]) == [1]
        for wrapped in (UsersOwnWrapper(dataset), Subset(UsersOwnWrapper(dataset), range(4))):
            assert next(iter(DataLoader(wrapped, 4))).tolist() == [0, -1, -2, -3]


def test_errors(server):
    with pytest.raises(ValueError, match="bos://bucket"):
        BosMapDataset.from_prefix("s3://bucket/d", endpoint=server.endpoint)
    missing = BosMapDataset.from_objects(["bos://bucket/none"], endpoint=server.endpoint)
    with pytest.raises(BosException, match="NoSuchKey"):
        missing[0].read()
