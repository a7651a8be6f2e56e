"""The connectors' `dcp` and `lightning` modules."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from support import environment_for, objects_under
from torchbucket.compat.bostorchconnector import dcp as bos
from torchbucket.compat.bostorchconnector.lightning import BosLightningCheckpoint
from torchbucket.compat.s3torchconnector import dcp as s3
from torchbucket.compat.s3torchconnector.lightning import S3LightningCheckpoint

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:Detected an existing"
)


@pytest.fixture(autouse=True)
def _keys(server, monkeypatch):
    monkeypatch.setattr("os.environ", environment_for(server))
    monkeypatch.setattr(
        "torchbucket.integrations.lightning._checkpoint_io.register", lambda config: None
    )


def test_either_connector_loads_what_the_other_saved(server):
    strategy = bos.BinaryPrefixStrategy(3, min_prefix_length=2)
    for value in (1.0, 2.0):
        writer = bos.BosStorageWriter(server.endpoint, "bos://bucket/a", prefix_strategy=strategy)
        dcp.save({"w": torch.tensor(value)}, storage_writer=writer)
    assert set(objects_under(server, "a/")) == {".metadata", "00/epoch_3/__0_0.distcp"}
    state = {"w": torch.tensor(0.0)}
    dcp.load(state, storage_reader=s3.S3StorageReader("us-east-1", "s3://bucket/a"))
    assert state["w"] == 2
    writer = s3.S3StorageWriter("us-east-1", "s3://bucket/a", overwrite=False)
    with pytest.raises(dcp.CheckpointException, match="already exists"):
        dcp.save(state, storage_writer=writer)


def test_prefixes_put_the_fastest_digit_first():
    strategy = s3.HexPrefixStrategy(min_prefix_length=1, prefix_count=17)
    assert list(map(strategy, (1, 11, 16, 17))) == ["10/__1_", "b0/__11_", "01/__16_", "00/__17_"]


def test_lightning(server):
    BosLightningCheckpoint(endpoint=server.endpoint).save_checkpoint({"epoch": 3}, "bos://bucket/a")
    plug_in = S3LightningCheckpoint("us-east-1")
    assert plug_in.load_checkpoint("s3://bucket/a") == {"epoch": 3}
    plug_in.remove_checkpoint("s3://bucket/a")
    assert server.keys() == []
