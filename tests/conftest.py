import contextlib
import gc
import os
import re
import signal
import sys
import uuid
from typing import NamedTuple

import hypothesis
import pytest
import trustme

import torchbucket as tb
from sites import Hub, Site
from support import AZURE_KEYS, EXPRESS_BUCKET, KEYS, TOKEN, Minio, azurite, config_for
from torchbucket.storage import connect, run
from torchbucket.storage._selection import Selection
from torchbucket.storage._trees import remove_tree
from torchbucket.testing import Server

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

OUTSIDE = re.compile(
    r"(ALIBABA|AWS|AZURE|BCE|BOS|CLOUDSDK|COS|GOOGLE|GS|MA|OBS|OSS|S3|STORAGE|TENCENTCLOUD|XDG)_.*|"
    r"HF_TOKEN.*|.*(DATASET|MODEL|CODE|OUTPUT)_(PATH|URL)|.*_proxy|(LOCAL_)?RANK|WORLD_SIZE",
    re.IGNORECASE,
)


def pytest_addoption(parser):
    parser.addoption("--bucket", help="a folder in a real store; see scripts/test-bucket")
    parser.addoption("--flowers", help="a folder of flower_photos, for the fine-tuning guide")


def pytest_collection_modifyitems(config, items):
    if config.getoption("bucket"):  # nothing else may see the user's keys
        items[:] = [item for item in items if item.path.name == "test_contract.py"]


def pytest_collection_finish():
    gc.freeze()  # or every full collection, also in each fork, walks all that has been imported


def pytest_generate_tests(metafunc):
    if "_backend" in metafunc.fixturenames:
        names = ["own"] if metafunc.config.getoption("bucket") else [*EMULATED, "minio", "local"]
        if metafunc.definition.path.name == "test_contract.py" and len(names) > 1:
            names += [*MORE_EMULATED, "fsspec", "web", "web-without-ranges", "hub"]
            names += [pytest.param("azurite", marks=pytest.mark.peers)]
        metafunc.parametrize("_backend", names, indirect=True, scope="session")


# A shell starts background commands with Ctrl-C ignored, and our scripts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def _no_real_accounts(tmp_path_factory, pytestconfig):
    if pytestconfig.getoption("bucket"):
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        for name in filter(OUTSIDE.fullmatch, list(os.environ)):
            patch.delenv(name)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_GCE_CHECK", "true")
        patch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(autouse=True)
def home(_no_real_accounts, tmp_path_factory, monkeypatch, pytestconfig):
    folder = tmp_path_factory.mktemp("home")
    if not pytestconfig.getoption("bucket"):
        monkeypatch.setenv("HOME", str(folder))
    return folder


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
def config(server):
    return config_for(server)


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """The paths of a CA's certificate, and of a server's key and chain."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    leaf = authority.issue_cert("127.0.0.1")
    leaf.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    return folder / "ca.pem", folder / "server.pem"


@pytest.fixture
def tls_server(certificates):
    with Server(certificate=certificates[1]) as server:
        yield server


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with contextlib.closing(Minio(tmp_path_factory.mktemp("minio"))) as minio:
        yield minio


class Backend(NamedTuple):
    name: str
    root: str  # an empty folder, ending in "/"
    config: tb.StoreConfig | None
    files: dict | None = None  # of a store that can only be read


# Each vendor as its documentation and users describe it, on our own server.
EMULATED = {
    "bos": ("bos", {}, ["ignore_if_match"]),
    "aws": ("s3", {"checksum": "crc32"}, ["padded_replies"]),
    "obs": (
        "obs",
        {"addressing": "virtual"},
        ["virtual_host_only", "md5_only", "v2_without_token", "encoded_marker_sticks", "bare_503"],
    ),
    "oss": (
        "oss",
        {"addressing": "virtual"},
        [
            "virtual_host_only",
            "md5_only",
            "ignore_range_past_end",
            "upper_case_etag",
            "v2_without_token",
        ],
    ),
    "odd-s3": ("s3", {}, ["v1_listing_only", "no_batch_delete", "equal_parts"]),
    "google": ("gs", {"credentials": TOKEN}, ["md5_only", "no_part_copy", "unpacks_gzip"]),
    "azure": ("az", {"credentials": AZURE_KEYS}, []),
}
# These differ in less, and only the contract runs on them.
MORE_EMULATED = {
    "cos": ("cos", {"addressing": "virtual"}, ["virtual_host_only", "md5_only", "padded_replies"]),
    "google-hmac": ("gs", {}, ["md5_only", "no_part_copy", "no_batch_delete"]),
    "express": ("s3", {"checksum": "crc32"}, []),
}


@pytest.fixture(scope="session")
def _backend(request, tmp_path_factory):
    if request.param == "own":
        root = f"{request.config.getoption('bucket').rstrip('/')}/test-{uuid.uuid4().hex}/"
        store, prefix = connect(root)
        try:
            run(store.put, prefix + "probe", b"")
        except tb.Error as error:
            pytest.exit(str(error), 1)
        yield Backend("own", root, None)
        list(remove_tree(store, prefix, Selection(hidden=True), dry_run=False))
    elif request.param == "local":
        yield Backend("local", f"{tmp_path_factory.mktemp('store')}/", None)
    elif request.param == "minio":
        yield Backend("minio", "s3://bucket/", config_for(request.getfixturevalue("minio")))
    elif request.param == "fsspec":
        yield Backend("fsspec", f"local://{tmp_path_factory.mktemp('store')}/", None)
    elif request.param.startswith("web"):
        with Site(ranges=request.param == "web") as site:
            yield Backend(request.param, f"{site.origin}/", None, site.files)
    elif request.param == "hub":
        with Site() as storage, Hub(storage) as hub, pytest.MonkeyPatch.context() as patch:
            patch.setattr("torchbucket.storage.backends._hub._SAME_COMMIT_S", 0)
            yield Backend("hub", "hf://own/data/", tb.StoreConfig(endpoint=hub.origin), hub.files)
    elif request.param == "azurite":
        with azurite(tmp_path_factory.mktemp("azurite")) as config:
            yield Backend("azurite", "az://bucket/", config)
    else:
        scheme, settings, quirks = (EMULATED | MORE_EMULATED)[request.param]
        bucket = EXPRESS_BUCKET if request.param == "express" else "bucket"
        with Server(bucket, quirks=quirks, log=False) as server:
            host = "localhost" if "addressing" in settings else "127.0.0.1"
            endpoint = f"http://{host}:{server.port}" + "/loopback" * (scheme == "az")
            config = tb.StoreConfig(endpoint=endpoint, **{"credentials": KEYS} | settings)
            yield Backend(request.param, f"{scheme}://{bucket}/", config)


@pytest.fixture
def backend(_backend):
    return _backend._replace(root=f"{_backend.root}{uuid.uuid4().hex}/")


@pytest.fixture
def small_lanes(monkeypatch):
    from texts import shrink

    shrink(monkeypatch)
