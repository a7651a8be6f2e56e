"""Addresses and settings. Nothing here connects."""

import pathlib

import pytest

import torchbucket as tb
from torchbucket.storage import parse_uri
from torchbucket.storage.backends._endpoint import resolve_endpoint
from torchbucket.storage.backends._routes import resolve_route

ACCELERATED = "s3-accelerate.dualstack.amazonaws.com"
FIPS = "s3-fips.dualstack.us-gov-west-1.amazonaws.com"


def resolve(uri, redirected_to=None, **settings):
    scheme, bucket, _ = parse_uri(uri)
    return resolve_endpoint(scheme, bucket, tb.StoreConfig(**settings), redirected_to)


@pytest.mark.parametrize(
    ("uri", "settings", "address"),
    [
        ("bos://b", {}, "https://b.bj.bcebos.com/"),
        ("bos://b", {"region": "gz"}, "https://b.gz.bcebos.com/"),
        ("bos://b", {"endpoint": "su.bcebos.com/"}, "https://b.su.bcebos.com/"),
        ("bos://su", {"endpoint": "su.bcebos.com"}, "https://su.su.bcebos.com/"),
        ("bos://b", {"endpoint": "http://b.su.bcebos.com:80"}, "http://b.su.bcebos.com/"),
        ("bos://b", {"endpoint": "b.cdn.bcebos.com"}, "https://b.cdn.bcebos.com/"),
        ("bos://b", {"endpoint": "http://127.0.0.1:9000"}, "http://127.0.0.1:9000/b/"),
        ("bos://b", {"endpoint": "d.example", "addressing": "custom-domain"}, "https://d.example/"),
        ("obs://b", {"region": "cn-east-3"}, "https://b.obs.cn-east-3.myhuaweicloud.com/"),
        ("obs://b", {"endpoint": "obs.private.example"}, "https://b.obs.private.example/"),
        ("obs://b", {"endpoint": "[::1]:8443"}, "https://[::1]:8443/b/"),
        ("s3://b", {}, "https://b.s3.us-east-1.amazonaws.com/"),
        ("s3://b.c", {}, "https://s3.us-east-1.amazonaws.com/b.c/"),
        ("s3://b", {"region": "cn-north-1"}, "https://b.s3.cn-north-1.amazonaws.com.cn/"),
        ("s3://b", {"endpoint": "oss-cn-a.aliyuncs.com"}, "https://b.oss-cn-a.aliyuncs.com/"),
        ("s3://b", {"endpoint": "cos.ap-a.myqcloud.com"}, "https://b.cos.ap-a.myqcloud.com/"),
        ("s3://b", {"endpoint": "cos.ap-a.tencentcos.cn"}, "https://b.cos.ap-a.tencentcos.cn/"),
        ("s3://b", {"endpoint": ACCELERATED}, f"https://b.{ACCELERATED}/"),
        ("s3://b", {"endpoint": f"b.{FIPS}"}, f"https://b.{FIPS}/"),
        ("s3://b", {"endpoint": "minio.example"}, "https://minio.example/b/"),
    ],
)
def test_addressing(uri, settings, address):
    endpoint = resolve(uri, **settings)
    assert endpoint.origin + endpoint.root == address


@pytest.mark.parametrize(
    ("uri", "host", "expected"),
    [
        ("bos://b", "gz.bcebos.com", ("gz", "crc32")),
        ("s3://b", "s3.gz.bcebos.com", ("gz", "md5")),
        ("s3://b", "s3.eu-west-3.amazonaws.com", ("eu-west-3", "crc32")),
        ("obs://b", "obs.cn-north-4.myhuaweicloud.com", ("cn-north-4", "md5")),
        ("s3://b", "cos-internal.ap-nanjing.tencentcos.cn", ("ap-nanjing", "md5")),
        ("s3://b", "cos.accelerate.myqcloud.com", ("us-east-1", "md5")),
        ("s3://b", "oss-accelerate-overseas.aliyuncs.com", ("us-east-1", "md5")),
        ("s3://b", ACCELERATED, ("us-east-1", "crc32")),
        ("s3://b", FIPS, ("us-gov-west-1", "crc32")),
        ("s3://b", "minio.example", ("us-east-1", "md5")),
    ],
)
def test_region_and_checksum_follow_from_the_host(uri, host, expected):
    endpoint = resolve(uri, endpoint=host)
    assert (endpoint.region, endpoint.checksum) == expected


def test_aws_redirect_moves_the_host_but_never_a_private_one():
    assert resolve("s3://b", "eu-west-1").host == "b.s3.eu-west-1.amazonaws.com"
    assert resolve("s3://b", "eu-west-1", endpoint=ACCELERATED).host == f"b.{ACCELERATED}"
    assert resolve("s3://b", "us-gov-east-1", endpoint=FIPS).host == f"b.{FIPS}".replace("we", "ea")
    moved = resolve("s3://b", "eu-west-1", endpoint="minio.example")
    assert (moved.host, moved.region) == ("minio.example", "eu-west-1")
    with pytest.raises(tb.ConfigError):
        resolve("s3://b", "elsewhere.example/")


def test_variables_and_the_aws_config_file(monkeypatch, home):
    with pytest.raises(tb.ConfigError, match="OBS_ENDPOINT"):
        resolve("obs://b")
    monkeypatch.setenv("S3_ENDPOINT", "obs.one.example")
    assert resolve("obs://b").origin == "https://b.obs.one.example"
    monkeypatch.setenv("OBS_ENDPOINT", "obs.two.example")
    monkeypatch.setenv("S3_USE_HTTPS", "0")
    assert resolve("obs://b").origin == "http://b.obs.two.example"
    (home / ".aws").mkdir()
    (home / ".aws/config").write_text("[profile work]\nregion = ap-east-1\n")
    assert resolve("s3://b", profile="work").host == "b.s3.ap-east-1.amazonaws.com"


def test_proxy_variables(monkeypatch):
    def proxy_for(endpoint):
        return resolve_route(resolve("s3://b", endpoint=endpoint), tb.StoreConfig()).proxy

    monkeypatch.setenv("HTTP_PROXY", "http://proxy.example:1")
    monkeypatch.setenv("no_proxy", ".inside.example")
    assert proxy_for("http://store.example") == "http://proxy.example:1"
    assert proxy_for("https://store.example") == ""
    assert proxy_for("http://store.inside.example") == ""
    assert proxy_for("http://127.0.0.1:9") == ""


def test_uris(tmp_path, monkeypatch, home):
    monkeypatch.chdir(tmp_path)
    assert parse_uri("BOS://b/a%20b?c#d//e") == ("bos", "b", "a%20b?c#d//e")
    assert parse_uri((tmp_path / "a b").as_uri()).key == f"{tmp_path}/a b"
    assert parse_uri("x/../y/").key == f"{tmp_path}/y/"
    assert parse_uri(pathlib.Path("~/z")).key == f"{home}/z"


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("nope://b/k", "is not known"),
        ("s3:///k", "not a bucket name"),
        ("s3://id:hunter2@b/k", "StoreConfig"),
        (pathlib.Path("bos://b/k"), "pathlib"),
        ("", "expected a URI"),
        (None, "expected a URI"),
    ],
)
def test_bad_uris(uri, message):
    with pytest.raises(tb.ConfigError, match=message) as caught:
        parse_uri(uri)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "settings",
    [
        {"part_size_mib": 1},
        {"max_requests": 0},
        {"max_requests": "8"},
        {"addressing": "host"},
        {"credentials": ("id", "secret")},
        {"endpoint": "https://host/bucket"},
        {"endpoint": "ftp://host"},
        {"endpoint": "host:port"},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(tb.ConfigError, match=next(iter(settings))):
        resolve("s3://b", **settings)
