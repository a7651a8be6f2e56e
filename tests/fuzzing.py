"""Our parsers as functions of bytes, with a good input for each and ways to damage it.

As a script, it fuzzes one of them under atheris: `python fuzzing.py PARSER FOLDER [FLAGS]`.
"""

import contextlib
import dataclasses
import gc
import gzip
import io
import json
import os
import random
import re
import struct
import sys
import zlib
from functools import partial
from pathlib import Path
from types import FunctionType

import torch

import torchbucket as tb
from archives import tarred, zipped
from support import FIXTURES, TESTS
from torchbucket.checkpoint._record import FileSum, Record, _checksum
from torchbucket.data.cache._records import encode, is_intact
from torchbucket.data.manifest import _manifest
from torchbucket.job._archives import unpack
from torchbucket.job._places import _sources
from torchbucket.recipes.config._reading import read_config
from torchbucket.recipes.config._sections import TaggingSection
from torchbucket.recipes.language._files import TextFile
from torchbucket.recipes.language._formats import read_blocks
from torchbucket.recipes.language._graphs import GraphHead
from torchbucket.recipes.language._parsing import ParsingHead
from torchbucket.recipes.language._roles import RoleHead
from torchbucket.recipes.language._sentences import convert
from torchbucket.recipes.language._tagging import EntityHead, SegmentationHead, TaggingHead
from torchbucket.recipes.vision._idx import parse_idx
from torchbucket.storage import connect, parse_uri
from torchbucket.storage.backends._credentials import CredentialSource
from torchbucket.storage.backends._dialect import Call
from torchbucket.storage.http._messages import Response

SECRET, NOWHERE = "fuzz-secret-key", "http://127.0.0.1:1"
HEADS = TaggingHead, EntityHead, SegmentationHead, ParsingHead, GraphHead, RoleHead
ODD = [
    *(b"", b"\0", b"\n", b"\r", b"\t", b" ", b'"', b"\\", b"/", b"..", b"\xff", b"\xef\xbb\xbf"),
    *(b"-1", b"0", b"1e999", b"9" * 30, b"9" * 5000, b"\xff" * 8, b"null", b"true", b"[]", b"{}"),
    *(b"[" * 3000, b"<a>" * 3000, b"&#0;", b"%", b"*", b'"\\ud800"', "猫²".encode(), b"\x1b[2J"),
]


def mutated(data, choose):
    for _ in range(choose.choice([1, 1, 2, 5])):
        at = choose.randrange(len(data) + 1)
        tokens = [match.span() for match in re.finditer(rb'"[^"]{0,40}"|[\w.-]+', data)]
        start, stop = choose.choice(tokens or [(at, at)])
        odd = choose.choice(ODD)
        data = choose.choice(
            [
                data[:at],
                data[:at] + choose.randbytes(1) + data[at + 1 :],
                data[:at] + odd + data[at:],
                data[:at] + odd[:8] + data[at + len(odd[:8]) :],
                data[:start] + odd + data[stop:],
                data[:start] + odd + data[stop:],
                data[:at] + data[start:],
            ]
        )
    return data


def text(data):
    return data.decode(errors="surrogateescape")


def uri(path, data):
    location = parse_uri(text(data))
    assert parse_uri(str(location)) == location


def endpoint(path, data):
    connect("s3://bucket/a", tb.StoreConfig(endpoint=text(data), anonymous=True))


def listing(path, data):
    scheme = "bos" if data.startswith(b"{") else "az" if b"Blob" in data else "s3"
    config = tb.StoreConfig(endpoint="http://127.0.0.1:1/account", anonymous=True, max_attempts=1)
    config = config if scheme == "az" else dataclasses.replace(config, endpoint=NOWHERE)
    client = connect(f"{scheme}://bucket/", config)[0].client
    parse = client.dialect.parse_listing
    exchange = client.send(Call("GET", query={"prefix": path.name}), lambda r: parse(r.body))
    next(exchange), next(exchange)  # its route and its request, which is never sent
    try:
        exchange.send(Response(200, b"HTTP/1.1 200 OK\r\n\r\n", data, None, ""))
    except StopIteration as done:
        page = done.value.page
        assert all(0 <= size < 1 << 63 for size in page.sizes)
        assert len(page.keys) == len(page.sizes) == len(page.etags) == len(page.times)
        "".join(page.keys + page.etags + page.folders).encode()


def credentials(path, data):
    scheme = "s3" if b"aws_" in data else "bos"
    source = CredentialSource(scheme, tb.StoreConfig(credentials_file=path))
    source._from_botocore = lambda: None
    source.current()


def manifest(path, data):
    """With its checksum made right, as after a fault in a program that wrote it."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        length = int.from_bytes(data[:8], "little")
        metadata = json.loads(data[8 : 8 + length])["__metadata__"]
        right = _manifest._checksum(metadata, memoryview(data)[8 + length :])
        data = data.replace(metadata["crc32"].encode(), right.encode(), 1)
    parsed = _manifest.Manifest.parse(data, path.name)
    config = tb.StoreConfig(endpoint="http://127.0.0.1:1", anonymous=True)
    try:
        dataset = tb.ObjectDataset(parsed, config=config)
    except (tb.ConfigError, tb.DataError):  # about its root or its format, and with the root's name
        return
    assert all(map(dataset.sample_id, range(len(dataset))))
    assert len(dataset.orphans) < 9


def record(path, data):
    """A cache's, or a checkpoint's with its checksum made right."""
    # Not `data == RECORD`, since a fuzzer that watches comparisons can forge a checksum.
    checksum = zlib.crc32(b"key" + data[4:]).to_bytes(4, "little")
    assert is_intact(b"key", memoryview(data)) == data.startswith(checksum)
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        (document := json.loads(data)).pop("crc32")
        data = json.dumps(document | {"crc32": _checksum(document)}).encode()
    found = Record.decode(data, 7, path.name)
    assert Record.decode(found.encode(), 7, path.name).files == found.files
    assert all(0 <= size < 1 << 63 for size, _ in found.files.values())  # reading checks the sums


def weights(path, data):
    tb.load(path)


def archive(path, data):
    for item in tb.ObjectDataset.from_archive(path, by_stem=False):
        assert len(item.read()) == item.size


def unpacking(path, data):
    unpack(str(path), str(path.with_name("out")), 100, path.name, set())
    assert {each.name for each in path.parent.iterdir()} <= {path.name, "out", "a.jpg"}


def lines(path, data):
    assert all(item.size for item in tb.ObjectDataset.from_lines(path))


def table(path, data):
    list(tb.ObjectDataset.from_table(path, files="path", label="y"))


def idx(path, data):
    """MNIST's, or Megatron's beside its tokens."""
    if not data.startswith(b"MM"):
        assert parse_idx(data, 3, path.name).ndim == 3
        return
    path.with_suffix(".idx").write_bytes(data)
    path.with_suffix(".bin").write_bytes(bytes(48))
    tokens = tb.ObjectDataset.from_tokens(path.with_suffix(".bin"), length=3)
    assert tokens[len(tokens) - 1].tolist() == [0] * 3


def sentences(path, data):
    file, section = TextFile(path.name, text(data)), TaggingSection(recipe="tagging", train="a")
    refusals = []
    for head in HEADS:
        try:
            blocks = read_blocks(file, may_be_text=head.reads_text)
            for each in convert(blocks, partial(head.annotate, section, "word"), path.name):
                assert each.tokens
        except tb.Error as error:
            refusals.append(error)
    if refusals:
        raise refusals[len(data) % len(refusals)]


def config(path, data):
    read_config(path)


def platform_list(path, data):
    _sources(path.name, text(data))


def saved(state, suffix):
    if suffix == "pt":
        torch.save(state, file := io.BytesIO())
        return file.getvalue()
    import safetensors.torch

    return safetensors.torch.save(state)


FILES = {"a/1.txt": b"abc" * 9, "a/猫": b"", "2.bin": b"\0\1"}
IDX = bytes([0, 0, 8, 3]) + (2).to_bytes(4, "big") * 3 + bytes(8)
MEGATRON = b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 20, 4, 0, 40, 0, 1, 2)
RECORD = bytes(encode(b"key", (torch.ones(3), "a")))
SEEDS = {
    uri: [b"s3://bucket/a/b.txt", b"file:///tmp/a%20b", b"~/a/../b/"],
    endpoint: [b"https://obs.cn-north-4.myhuaweicloud.com:443/", b"http://[::1]:9000"],
    listing: [
        b'{"isTruncated": false, "commonPrefixes": [{"prefix": "a/"}], "contents": '
        b'[{"key": "a", "size": 12, "eTag": "ab", "lastModified": "2020-01-01T00:00:00Z"}]}',
        b"<ListBucketResult><IsTruncated>false</IsTruncated><EncodingType>url</EncodingType>"
        b"<Contents><Key>a%20b</Key><LastModified>2020-01-01T00:00:00Z</LastModified><ETag>"
        b"&quot;ab&quot;</ETag><Size>12</Size></Contents><CommonPrefixes><Prefix>a/</Prefix>"
        b"</CommonPrefixes></ListBucketResult>",
        b'<EnumerationResults><Blobs><Blob><Name Encoded="true">a%01</Name><Properties>'
        b"<Last-Modified>Wed, 01 Jan 2020 00:00:00 GMT</Last-Modified><Etag>0x8D</Etag>"
        b"<Content-Length>12</Content-Length></Properties></Blob><BlobPrefix><Name>a/</Name>"
        b"</BlobPrefix></Blobs><NextMarker /></EnumerationResults>",
    ],
    credentials: [
        f"[Defaults]\nAk = id\nSk = {SECRET}\n".encode(),
        f"[default]\naws_access_key_id=id\naws_secret_access_key='{SECRET}' # mine\n".encode(),
    ],
    manifest: [path.read_bytes() for path in sorted(FIXTURES.glob("shapes-v*/*.manifest"))],
    record: [
        RECORD,
        Record(7, "step-000000000007-0123abcd", {"state.pt": FileSum(1, b"abcd")}, {}).encode(),
        Record(7, "step-000000000007-0123abcd", {}, {"f1": 0.5}, (("f1", "max"),), ("a",)).encode(),
    ],
    weights: [saved({"w": torch.ones(2, 2)}, suffix) for suffix in ("pt", "safetensors")],
    archive: [zipped(FILES), tarred(FILES)[:4608]],
    unpacking: [zipped(FILES), tarred(FILES)[:4608], tarred(FILES, "w:xz")],
    lines: ["a\r\n\n猫\n".encode(encoding) for encoding in ("utf-8-sig", "utf-16", "gb18030")],
    table: [b'path;y;note\na.jpg;1;"a;b"\n./a.jpg;2;\n', b'{"path": "a.jpg", "y": "cat", "n": 1}'],
    idx: [IDX, gzip.compress(IDX, mtime=0), MEGATRON],
    sentences: [
        b"# id = 1\n1-2\tab\t_\t_\t_\t_\t_\t_\t_\t_\n1\ta\t_\tO\t_\t_\t2\tdet\t_\t_\n"
        b"2\tb\t_\tB-X\t_\t_\t0\troot\t_\t_\n\n",
        b"1\ta\t_\tX\t_\t_\t0\troot\t0:root\t_\n1.1\tb\t_\t_\t_\t_\t_\t_\t1:conj\t_\n"
        b"2\tc\t_\tX\t_\t_\t1\tobj\t1.1:obj|1:obj\t_\n\n",
        b"We - (A0*)\nsee see (V*)\nthe - (A1*\ncat - *)\n\n",
        "-DOCSTART- O\n\n猫 B-PER\n狗 I-PER\n\n. O\n".encode(),
    ],
    config: [path.read_bytes() for path in sorted(TESTS.parent.glob("examples/language/*.toml"))],
    platform_list: [b'[{"dataset_url": "obs://bucket/a.zip", "dataset_name": "a.zip"}]'],
}


def check(parser, path, data):
    """It works, or raises a `tb.Error` that says where."""
    path.write_bytes(data)
    try:
        parser(path, data)
    except tb.Error as error:
        message = str(error)
    else:
        return
    assert parser in (uri, endpoint) or path.name in message, message
    assert SECRET not in message


def fuzz(name, folder, flags):
    """Half of the changes are libFuzzer's own, and it keeps the inputs that reach new code."""
    import atheris

    def mutate(data, most, seed):
        choose = random.Random(seed)
        return mutated(data, choose)[:most] if seed % 2 else atheris.Mutate(data, most)

    parser, corpus = globals()[name], folder / "corpus"
    corpus.mkdir()
    (folder / "a.jpg").touch()
    for number, seed in enumerate(SEEDS[parser]):
        (corpus / str(number)).write_bytes(seed)
        check(parser, folder / "the-input", seed)  # which imports what it needs
    for function in gc.get_objects():
        if type(function) is FunctionType and "/src/torchbucket/" in function.__code__.co_filename:
            atheris.instrument_func(function)
    os.fsync = lambda descriptor: None  # most of the time otherwise
    arguments = [sys.argv[0], str(corpus), f"-artifact_prefix={folder}/", *flags]
    atheris.Setup(arguments, partial(check, parser, folder / "the-input"), custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    fuzz(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
