import argparse
import io

import pytest
import safetensors.torch
import torch

import torchbucket as tb
from support import MIB, config_for, read, write
from torchbucket.storage import connect
from torchbucket.storage.io import _writer
from torchbucket.testing import Fault


def tensors():
    generator = torch.Generator().manual_seed(0)
    state = {f"small{n}": torch.rand(n, generator=generator) for n in range(50)}
    state |= {f"large{n}": torch.rand(n * MIB // 4 + 1, generator=generator) for n in (3, 11)}
    return state | {"half": torch.ones(3, 2).bfloat16().T, "flag": torch.tensor(True)}


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_files_are_torchs_own(backend):
    state, uri = tensors(), backend.root + "model.pt"
    tb.save(state, uri, config=backend.config)
    assert_equal(torch.load(io.BytesIO(read(uri, backend.config))), state)
    assert_equal(tb.load(uri, config=backend.config), state)


def test_map_location_and_the_old_format(server, config):
    torch.save(tensors(), file := io.BytesIO(), _use_new_zipfile_serialization=False)
    server.put({"old.pt": file.getvalue()})
    assert_equal(tb.load("s3://bucket/old.pt", config=config), tensors())
    for name in ("m.pt", "m.safetensors"):
        tb.save(tensors(), f"s3://bucket/{name}", config=config)
        assert tb.load(f"s3://bucket/{name}", map_location="meta", config=config)["flag"].is_meta


def test_safetensors_agree_with_the_library(server, config):
    state = tensors()
    tb.save(state | {"tied": state["small3"]}, "bos://bucket/ours.safetensors", config=config)
    assert_equal(
        safetensors.torch.load(server.get("ours.safetensors")), state | {"tied": state["small3"]}
    )
    theirs = safetensors.torch.save({name: tensor.contiguous() for name, tensor in state.items()})
    server.put({"theirs": theirs, "cut": theirs[:-1]})
    assert_equal(tb.load("bos://bucket/theirs", config=config), state)
    with pytest.raises(tb.DataError, match="bucket/cut"):
        tb.load("bos://bucket/cut", config=config)
    with pytest.raises(tb.ConfigError, match="flat dict"):
        tb.save({"model": state}, "bos://bucket/nested.safetensors", config=config)


@pytest.mark.parametrize(
    "name", ["float8_e8m0fnu", "float4_e2m1fn_x2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
)
def test_narrow_floats_agree_with_the_library(tmp_path, name):
    if not hasattr(torch, name):
        pytest.skip("needs a later PyTorch")
    data, dtype = torch.arange(6, dtype=torch.uint8).reshape(2, 3), getattr(torch, name)
    for number, (save, load) in enumerate(
        [(tb.save, safetensors.torch.load_file), (safetensors.torch.save_file, tb.load)]
    ):
        save({"w": data.view(dtype)}, path := tmp_path / f"{number}.safetensors")
        found = load(path)["w"]
        assert (found.dtype, found.view(torch.uint8).tolist()) == (dtype, data.tolist())


def test_weights_only_is_the_default(tmp_path):
    tb.save({"args": argparse.Namespace(a=1)}, tmp_path / "k")
    with pytest.raises(tb.DataError, match=r"argparse.Namespace.*weights_only=False"):
        tb.load(tmp_path / "k")
    assert tb.load(tmp_path / "k", weights_only=False)["args"].a == 1


@pytest.mark.parametrize("content", [b"", b"<html>", b"PK\x03\x04" + bytes(100), b"hello"])
def test_other_files_are_named(tmp_path, content):
    write(tmp_path / "other", content)
    with pytest.raises(tb.DataError, match="other"):
        tb.load(tmp_path / "other")


def test_a_failure_of_the_store_comes_out_as_itself(server):
    config = config_for(server, max_attempts=1, memory_budget_mib=16)
    tb.save(tensors(), "s3://bucket/k", config=config)
    for after in (0, 2, 5):
        server.inject(Fault("error", "get", after=after, times=None))
        with pytest.raises(tb.UnavailableError):
            tb.load("s3://bucket/k", config=config)
    server.inject(Fault("error", "put_part", times=None))
    with pytest.raises(tb.UnavailableError):
        tb.save(torch.zeros(10 * MIB), "s3://bucket/k", config=config)
    server.inject()
    assert_equal(tb.load("s3://bucket/k", config=config), tensors())


@pytest.mark.parametrize("equal", [False, True])
def test_a_stream_longer_than_the_most_parts(server, monkeypatch, equal):
    """With the limits scaled down from 10,000 parts to 4."""
    monkeypatch.setattr(_writer, "MOST_PARTS", 4)
    monkeypatch.setattr(_writer, "_PARTS_A_SIZE", 1)
    config, data = config_for(server, part_size_mib=5), bytes(30 * MIB)
    if equal:
        server.configure(quirks=["equal_parts"])
        connect("s3://bucket", config)[0].needs_equal_parts = True
        with pytest.raises(tb.StoreError, match=r"size_hint_bytes.*part_size_mib"):
            write("s3://bucket/k", data, config)
    with tb.open(
        "s3://bucket/k", "wb", config=config, size_hint_bytes=len(data) if equal else None
    ) as file:
        file.write(data)
    assert (server.get("k"), server.uploads()) == (data, [])
