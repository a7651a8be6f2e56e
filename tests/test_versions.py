"""What needs a later PyTorch says so."""

import pytest
import torch

import torchbucket as tb
from torchbucket._util.versions import has_torch_for, require_torch_for


def test_a_feature_names_its_version(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.6.0+cu124")
    require_torch_for("ONNX")
    with pytest.raises(tb.ConfigError, match=r"for fsdp, upgrade PyTorch from 2.6.0\+cu124 to 2.7"):
        require_torch_for("fsdp")
    monkeypatch.setattr(torch, "__version__", "2.10.0.dev20260101")
    require_torch_for("fsdp")


def test_every_public_name_loads_on_any_version(tmp_path):
    assert all(getattr(tb, name) for name in tb.__all__)
    if not has_torch_for("StorageReader and StorageWriter"):
        with pytest.raises(tb.ConfigError, match=r"to 2\.4"):
            tb.StorageWriter(tmp_path)
