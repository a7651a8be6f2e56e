import io
import struct

import numpy as np
import pytest
import torch

import torchbucket as tb
from support import logged, make_tree

TOKENS = np.arange(60_000, 60_023)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def megatron(code, size, lengths=(20, 3)):
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 2, 3)
    return head + struct.pack("<2i2q3q", *lengths, 0, lengths[0] * size, 0, 1, 2)


@pytest.mark.parametrize(
    ("files", "dtype"),
    [
        ({"a.bin": TOKENS.astype("<u2").tobytes()}, "uint16"),
        ({"a.bin": TOKENS.astype("<i4").tobytes()}, torch.int32),
        ({"a.npy": TOKENS.astype("<u4").tobytes()}, np.uint32),
        ({"a.npy": npy(TOKENS.astype(">u2")), "notes.txt": b"hello"}, None),
        ({"a.npy": npy(TOKENS[:22].reshape(2, 11))}, "int64"),
        ({"a.bin": TOKENS.astype("<u2").tobytes(), "a.idx": megatron(8, 2)}, None),
        (
            {"a.bin": TOKENS.astype("<i4").tobytes(), "a.idx": megatron(4, 4), "b.npy": npy([1])},
            None,
        ),
    ],
    ids=range(7),
)
def test_each_kind_gives_the_same_samples(tmp_path, files, dtype):
    data = tb.ObjectDataset.from_tokens(make_tree(tmp_path / "d", files), length=5, dtype=dtype)
    data.save_manifest(tmp_path / "index")
    for each in (data, tb.ObjectDataset.from_manifest(tmp_path / "index")):
        assert torch.equal(torch.stack(list(each)), torch.arange(60_000, 60_020).reshape(4, 5))
        assert (each[-1].dtype, each[-1][0]) == (torch.int64, 60_015)


def test_a_shuffle_is_full_and_fetches_only_its_samples(server, config):
    server.put({f"t/{n}.bin": np.arange(100_000, dtype="<u4").tobytes() for n in range(2)})
    data = tb.ObjectDataset.from_tokens("s3://bucket/t", length=1000, dtype="u4", config=config)
    assert sum(request.sent for request in logged(server, "get")) < 10_000
    assert data[150][0] == 50_000
    assert [request.sent for request in logged(server, "get")] == [4000]
    assert tb.Loader(data, 4, shuffle=True).state_dict()["order"] == "shuffled"


@pytest.mark.parametrize(
    ("files", "dtype", "message"),
    [
        ({"a.bin": bytes(20)}, None, "a.bin does not say what type"),
        ({"a.bin": bytes(21)}, "uint16", "a.bin is cut off"),
        ({"a.bin": bytes(8)}, "uint16", "no file has as many as 5 tokens"),
        ({"a.bin": bytes(20)}, "float32", "whole numbers"),
        ({"a.npy": npy(TOKENS)}, "uint16", "has tokens of int64, not uint16"),
        ({"a.npy": npy(TOKENS)[:-8]}, None, "a.npy ends at byte 304, and its header says at 312"),
        ({"a.npy": npy(TOKENS)[:20]}, None, "damaged header"),
        ({"a.npy": npy(np.ones(9))}, None, "must hold whole numbers"),
        ({"a.npy": npy(np.ones((3, 3), int).T)}, None, "row by row"),
        ({"a.bin": bytes(44), "a.idx": megatron(8, 2)}, None, "a.idx says at 46"),
        ({"a.bin": bytes(46), "a.idx": megatron(8, 2)[:40]}, None, "a.idx is cut off"),
        ({"a.bin": bytes(46), "a.idx": b"TNTIDX"}, None, "not a Megatron index"),
        ({"a.bin.zst": bytes(46)}, "uint16", "uncompressed"),
    ],
    ids=range(13),
)
def test_what_is_no_token_file(tmp_path, files, dtype, message):
    path = make_tree(tmp_path, files) / next(iter(files))
    with pytest.raises(tb.Error, match=message):
        tb.ObjectDataset.from_tokens(path, length=5, dtype=dtype)
