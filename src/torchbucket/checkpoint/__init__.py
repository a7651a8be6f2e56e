"""Saving and finding checkpoints."""

from torchbucket.checkpoint._background import Background
from torchbucket.checkpoint._checkpoints import Checkpoints
from torchbucket.checkpoint._export import export
from torchbucket.checkpoint._file_checkpoints import FileCheckpoints
from torchbucket.checkpoint._health import check_health
from torchbucket.checkpoint._owner import claim_on
from torchbucket.checkpoint._reading import Checkpoint
from torchbucket.checkpoint._retention import best_step
from torchbucket.checkpoint._snapshot import Snapshots
from torchbucket.checkpoint._summary import summarize_checkpoints
from torchbucket.checkpoint.layouts._safetensors import (
    read_metadata,
    read_safetensors,
    write_safetensors,
)
from torchbucket.checkpoint.layouts._sharded_states import ShardsLike, has_shards, is_sharded
from torchbucket.checkpoint.layouts._torch_file import load, pieces_for, save
