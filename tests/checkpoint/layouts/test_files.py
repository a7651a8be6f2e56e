import argparse
import io
import types
import zipfile
from unittest import mock

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchbucket as tb
from support import MIB, config_for, read, write
from torchbucket._util.zip_layout import lay_out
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
    monkeypatch.setattr(_writer, "_PARTS_BETWEEN_DOUBLINGS", 1)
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


@settings(max_examples=25)
@given(st.lists(st.sampled_from([0, 1, 63, 4099, MIB // 4, MIB + 1, 3 * MIB]), max_size=9))
def test_any_sizes_give_a_sound_zip_that_both_ways_read(tmp_path_factory, sizes):
    path, config = tmp_path_factory.mktemp("z") / "a.pt", tb.StoreConfig(part_size_mib=5)
    state = [torch.randint(255, (size,), dtype=torch.uint8) for size in sizes]
    tb.save(state, path, config=config)
    assert zipfile.ZipFile(path).testzip() is None
    assert_equal(torch.load(path), state)
    for _ in range(2):
        with mock.patch.object(torch, "load", None):
            assert_equal(tb.load(path), state)
        torch.save(state, path)


def test_zip64_headers_are_read_by_zipfile(tmp_path):
    sizes = [5, 5 << 30, 7]
    headers, directory, _ = lay_out([(f"a/{n}", size) for n, size in enumerate(sizes)])
    with open(tmp_path / "sparse.zip", "wb") as file:
        for header, size in zip(headers, sizes, strict=True):
            file.write(header)
            assert file.tell() % 64 == 0
            file.seek(size, 1)
        file.write(directory)
    archive = zipfile.ZipFile(tmp_path / "sparse.zip")
    assert [entry.file_size for entry in archive.infolist()] == sizes
    assert archive.open("a/1").read(3) == bytes(3)
    assert archive.infolist()[2].header_offset > 5 << 30


def test_every_kind_of_value_comes_back_as_from_torch(tmp_path):
    base = torch.arange(6.0)
    plain = {"view": base[2:].view(2, 2).T, "base": base, "p": torch.nn.Parameter(torch.ones(2))}
    plain |= {"bytes": b"\xff", "set": {1}, "kind": torch.int8, "size": base.shape, 5: (None, 1.5)}
    plain |= {"grad": torch.ones(1, requires_grad=True), "complex": torch.ones(1) * 1j}
    others = [{}, {"sparse": torch.eye(2).to_sparse()}, {"conj": (torch.ones(1) * 1j).conj()}]
    for more in [*others, {"meta": torch.ones(2, device="meta")}]:
        tb.save(plain | more, path := tmp_path / "a.pt")
        found = tb.load(path, weights_only=False)
        assert repr(found) == repr(torch.load(path, weights_only=False)) == repr(plain | more)
        found["base"].zero_()
        assert not found["view"].any()


def test_a_file_cannot_reach_beyond_its_bytes_or_call_anything(tmp_path):
    def rewritten(change):
        with (
            zipfile.ZipFile(tmp_path / "a.pt") as old,
            zipfile.ZipFile(tmp_path / "b.pt", "w") as new,
        ):
            for name in old.namelist():
                new.writestr(name, change(old.read(name)) if "pkl" in name else old.read(name))
        return tmp_path / "b.pt"

    tb.save(torch.ones(77), tmp_path / "a.pt")
    assert_equal(tb.load(rewritten(bytes)), torch.ones(77))
    for old, new in [(b"KM\x85", b"Kz\x85"), (b"collections\nOrderedDict", b"os\ngetcwd")]:
        with pytest.raises(tb.DataError):
            tb.load(rewritten(lambda data, old=old, new=new: data.replace(old, new)))


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "old.pt"])
def test_into_fills_tensors_in_place(server, config, name):
    state, uri = tensors(), f"s3://bucket/{name}"
    state["tied"] = state["large3"]
    if name == "old.pt":
        torch.save(state, file := io.BytesIO(), _use_new_zipfile_serialization=False)
        server.put({name: file.getvalue()})
    else:
        tb.save(state, uri, config=config)
    into = {key: torch.zeros_like(value) for key, value in state.items() if key != "small7"}
    into |= {"small9": torch.zeros(9).double(), "small8": torch.nn.Parameter(torch.zeros(8))}
    own = dict(into)
    assert tb.load(uri, into=into, config=config) is into
    assert all(into[key] is own[key] for key in own)
    torch.testing.assert_close(into, state, rtol=0, atol=0, check_dtype=False)
    with pytest.raises(tb.DataError, match=r"into\['flag'\] .* shape \(2,\).* shape \(\)"):
        tb.load(uri, into={"flag": torch.ones(2)}, config=config)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_saving_and_loading_leave_tensors_resizable_and_tell_autograd(tmp_path, name):
    saved, own = torch.ones(4), torch.nn.Parameter(torch.zeros(4))
    tb.save({"a": saved}, tmp_path / name)
    loss = own.square().sum()
    tb.load(tmp_path / name, into={"a": own})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    for tensor in (saved, own, tb.load(tmp_path / name)["a"]):
        assert tensor.tolist() == [1] * 4
        tensor.untyped_storage().resize_(64)


def test_what_into_lacks_is_whole_and_apart_from_it(tmp_path):
    weights = {"w": torch.arange(5.0)}
    tb.save({"model": weights, "best": weights, "w": weights["w"]}, tmp_path / "a.pt")
    for wrap in (dict, types.MappingProxyType):
        own = torch.zeros(5)
        state = tb.load(tmp_path / "a.pt", into=wrap({"model": wrap({"w": own})}))
        assert state["model"]["w"] is own
        own += 1
        assert (
            (own - 1).tolist() == state["best"]["w"].tolist() == state["w"].tolist() == [*range(5)]
        )
    with pytest.raises(tb.ConfigError, match=r"into\['model'\] is a Linear; give its state_dict"):
        tb.load(tmp_path / "a.pt", into={"model": torch.nn.Linear(1, 1)})


def test_of_tensors_that_are_tied_only_in_into_the_last_counts(server, config):
    tb.save({"a": torch.ones(2 * MIB), "b": torch.zeros(2 * MIB)}, "s3://bucket/a", config=config)
    server.inject(Fault("late", "get", after=3, delay_s=0.3))
    own = torch.full([2 * MIB], 7.0)
    tb.load("s3://bucket/a", into={"a": own, "b": own.detach()}, config=config)
    assert not own.any()


def test_into_takes_a_model_with_ties_and_a_fresh_optimizer(tmp_path):
    def made():
        model = torch.nn.Sequential(torch.nn.Embedding(4, 2), torch.nn.Linear(2, 4))
        model[1].weight = model[0].weight
        return model, torch.optim.Adam(model.parameters())

    (model, optimizer), (other, fresh) = made(), made()
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    runs = tb.Checkpoints(tmp_path)
    runs.save(1, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    state = runs.load(into={"model": other.state_dict(), "optimizer": fresh.state_dict()}).state
    fresh.load_state_dict(state["optimizer"])
    assert_equal(other.state_dict(), model.state_dict())
    assert_equal(fresh.state_dict()["state"], optimizer.state_dict()["state"])
