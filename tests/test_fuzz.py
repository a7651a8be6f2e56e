"""Every parser of ours, on damaged input: it works or raises a `tb.Error` that says where.

The long run is `scripts/test -m slow tests/test_fuzz.py`.
"""

import contextlib
import gzip
import io
import json
import random
import re

import pytest
import torch

import torchbucket as tb
from archives import tarred, zipped
from support import FIXTURES, TESTS
from torchbucket.checkpoint._record import FileSum, Record
from torchbucket.data.cache._records import encode, is_intact
from torchbucket.data.manifest import _manifest
from torchbucket.job._archives import unpack
from torchbucket.job._places import _sources
from torchbucket.recipes.config._reading import read_config
from torchbucket.recipes.config._sections import TaggingSection
from torchbucket.recipes.language._files import TextFile
from torchbucket.recipes.language._formats import read_blocks
from torchbucket.recipes.language._parsing import ParsingHead
from torchbucket.recipes.language._sentences import convert
from torchbucket.recipes.language._tagging import EntityHead, SegmentationHead, TaggingHead
from torchbucket.recipes.vision._idx import parse_idx
from torchbucket.storage import connect, parse_uri
from torchbucket.storage.backends._credentials import CredentialSource
from torchbucket.storage.backends._dialect import Call
from torchbucket.storage.http._messages import Response

SECRET = "fuzz-secret-key"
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
    scheme = "bos" if data.startswith(b"{") else "s3"
    config = tb.StoreConfig(endpoint="http://127.0.0.1:1", anonymous=True, max_attempts=1)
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
    with contextlib.suppress(tb.ConfigError):  # its root is no URI, which is said
        dataset = tb.ObjectDataset(parsed, config=config)
        assert all(map(dataset.sample_id, range(len(dataset))))
        assert len(dataset.orphans) < 9


def cache_record(path, data):
    assert is_intact(b"key", memoryview(data)) == (data == RECORD)


def checkpoint_record(path, data):
    assert Record.decode(data, 7, path.name).step == 7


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
    assert parse_idx(data, 3, path.name).ndim == 3


def sentences(path, data):
    file, section = TextFile(path.name, text(data)), TaggingSection(recipe="tagging", train="a")
    head = [TaggingHead, EntityHead, SegmentationHead, ParsingHead][len(data) % 4]
    blocks = read_blocks(file, may_be_text=head.reads_text)
    for each in convert(blocks, lambda block: head.annotate(section, "word", block), path.name):
        assert len(each.tokens) == len(each.tags) > 0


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
    ],
    credentials: [
        f"[Defaults]\nAk = id\nSk = {SECRET}\n".encode(),
        f"[default]\naws_access_key_id=id\naws_secret_access_key='{SECRET}' # mine\n".encode(),
    ],
    manifest: [path.read_bytes() for path in sorted(FIXTURES.glob("shapes-v*/*.manifest"))],
    cache_record: [RECORD],
    checkpoint_record: [
        Record(7, "step-000000000007-0123abcd", {"state.pt": FileSum(1, b"abcd")}, {}).encode()
    ],
    weights: [saved({"w": torch.ones(2, 2)}, suffix) for suffix in ("pt", "safetensors")],
    archive: [zipped(FILES), tarred(FILES)[:4608]],
    unpacking: [zipped(FILES), tarred(FILES)[:4608], tarred(FILES, "w:xz")],
    lines: ["a\r\n\n猫\n".encode(encoding) for encoding in ("utf-8-sig", "utf-16", "gb18030")],
    table: [b'path;y;note\na.jpg;1;"a;b"\n./a.jpg;2;\n', b'{"path": "a.jpg", "y": "cat", "n": 1}'],
    idx: [IDX, gzip.compress(IDX, mtime=0)],
    sentences: [
        b"# id = 1\n1-2\tab\t_\t_\t_\t_\t_\t_\t_\t_\n1\ta\t_\tO\t_\t_\t2\tdet\t_\t_\n"
        b"2\tb\t_\tB-X\t_\t_\t0\troot\t_\t_\n\n",
        "-DOCSTART- O\n\n猫 B-PER\n狗 I-PER\n\n. O\n".encode(),
    ],
    config: [path.read_bytes() for path in sorted(TESTS.parent.glob("examples/language/*.toml"))],
    platform_list: [b'[{"dataset_url": "obs://bucket/a.zip", "dataset_name": "a.zip"}]'],
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("count", [120, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("parser", SEEDS, ids=lambda parser: parser.__name__)
def test_damaged_input(parser, count, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)  # most of the time otherwise
    (tmp_path / "a.jpg").write_bytes(b"")
    choose, path = random.Random(0), tmp_path / "the-input"
    for number in range(count):
        data = mutated(choose.choice(SEEDS[parser]), choose)
        path.write_bytes(data)
        try:
            parser(path, data)
        except tb.Error as error:
            message = str(error)
        except Exception as error:
            raise AssertionError(f"input {number}: {data[:600]!r}") from error
        else:
            continue
        assert parser in (uri, endpoint) or path.name in message, message
        assert SECRET not in message
