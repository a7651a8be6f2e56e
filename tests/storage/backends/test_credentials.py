import datetime
import json
import sys
import threading
import time

import pytest

import torchbucket as tb
from support import KEYS, MIB, config_for, random_bytes, read, run_python, script, write
from torchbucket.storage.backends._credentials import CredentialSource
from torchbucket.testing import Fault

CLEAN = "[Defaults]\nAk = id\nSk = se#cr;et=\nSts = \n"


def save(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def find(scheme, **settings):
    return CredentialSource(scheme, tb.StoreConfig(**settings)).current()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        ("# 密钥\n" + CLEAN).encode("gb18030"),
        "[defaults]\nAK=id\nsk=se#cr;et=\nSts=",
        '[ Defaults ]\n  Ak =\t"id"  \n\tSk = \'se#cr;et=\'\nSts = ""\n',
        "[Defaults]\nAk = id  # mine\nSk: se#cr;et= ; old\nSts = # none\n#Sk = other\n",
        "[default]\nAk＝“id”\nSk =\u00a0se#cr;et=\u200b\n",
        "Ak = id\nSk = se#cr;et=\n",
    ],
)
def test_files_as_people_save_them(home, content):
    save(home / ".baidubce/credentials", content)
    assert find("bos") == tb.Credentials("id", "se#cr;et=")


def test_bos_order(home, monkeypatch):
    monkeypatch.setenv("BCE_ACCESS_KEY_ID", "variable")
    monkeypatch.setenv("BCE_SECRET_ACCESS_KEY", "secret")
    save(home / ".baidubce/credentials", "[Defaults]\nAk=\nSk=\n")
    assert find("bos").access_key_id == "variable"
    save(home / ".go-bcecli/credentials", "[Defaults]\nAk=cli\nSk=secret\nSts=token")
    assert find("bos") == tb.Credentials("cli", "secret", "token")
    save(home / ".baidubce/credentials", CLEAN)
    assert find("bos").access_key_id == "id"
    assert find("bos", credentials=KEYS) == KEYS


def test_obs_variables(monkeypatch):
    monkeypatch.setenv("OBS_ACCESS_KEY_ID", "id\r")
    with pytest.raises(tb.AccessError, match="has OBS_ACCESS_KEY_ID but no OBS_SECRET"):
        find("obs")
    monkeypatch.setenv("OBS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv("OBS_SECURITY_TOKEN", "token")
    assert find("obs") == tb.Credentials("id", "secret", "token")


def test_aws_chain(home, monkeypatch):
    answer = json.dumps({"Version": 1, "AccessKeyId": "process", "SecretAccessKey": "secret"})
    save(home / "keys.py", f"print({answer!r})")
    save(home / ".aws/config", f"[default]\ncredential_process = {sys.executable} {home}/keys.py")
    assert find("s3").access_key_id == "process"
    section = "[{0}]\r\naws_access_key_id={0}\r\naws_secret_access_key=secret\r\n"
    save(home / ".aws/credentials", "\ufeff" + section.format("default") + section.format("work"))
    assert find("s3").access_key_id == "default"
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "variable")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    assert find("s3").access_key_id == "variable"
    assert find("s3", profile="work").access_key_id == "work"


@pytest.mark.parametrize(
    ("scheme", "places"),
    [
        ("bos", r"\.baidubce/credentials.*\.go-bcecli/credentials.*BCE_ACCESS_KEY_ID"),
        ("obs", "OBS_ACCESS_KEY_ID"),
        ("s3", r"AWS_ACCESS_KEY_ID.*\.aws/credentials.*AWS chain"),
    ],
)
def test_with_none_the_error_lists_the_places(server, scheme, places):
    with pytest.raises(tb.AccessError, match=places):
        tb.open(f"{scheme}://bucket/k", config=tb.StoreConfig(endpoint=server.endpoint))


@pytest.mark.parametrize("scheme", ["bos", "s3"])
def test_wrong_keys_are_explained_and_never_shown(server, scheme):
    keys = tb.Credentials(KEYS.access_key_id, "wrong-secret")
    config = config_for(server, credentials=keys, proxy="")
    with pytest.raises(tb.AccessError, match=r"SignatureDoesNotMatch.*StoreConfig") as caught:
        tb.open(f"{scheme}://bucket/k", config=config)
    assert "wrong-secret" not in f"{caught.value} {config} {keys}"


def test_a_named_file_never_gives_way_to_another_identity(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "other")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    with pytest.raises(tb.AccessError, match="typo"):
        find("s3", credentials_file=tmp_path / "typo")
    with pytest.raises(tb.AccessError, match="typo cannot be read"):
        find("bos", credentials_file=tmp_path / "typo")


@pytest.mark.parametrize(
    "proxy", ["http://me:hun#ter2@127.0.0.1:1", "htp://me:hunter2@127.0.0.1:1"]
)
def test_a_bad_proxy_is_not_quoted(server, proxy):
    with pytest.raises(tb.ConfigError, match="proxy") as caught:
        read("s3://bucket/k", config_for(server, proxy=proxy))
    assert "ter2" not in str(caught.value)


def test_keys_cannot_add_a_header():
    with pytest.raises(tb.ConfigError, match="session_token"):
        tb.Credentials("id", "secret", "token\r\nX-Other: 1")


@pytest.mark.parametrize("scheme", ["bos", "s3"])
def test_anonymous(server, scheme):
    server.put({"k": b"data"})
    config = tb.StoreConfig(endpoint=server.endpoint, anonymous=True)
    with pytest.raises(tb.AccessError, match="anonymous"):
        read(f"{scheme}://bucket/k", config)
    server.configure(public=True)
    assert read(f"{scheme}://bucket/k", config) == b"data"


@pytest.mark.parametrize("scheme", ["bos", "s3"])
def test_function_is_asked_again_mid_upload_and_mid_read(server, scheme):
    issued = []

    def rotate():
        for old in issued:
            server.set_credentials(old.access_key_id, "secret", old.session_token, expired=True)
        issued.append(tb.Credentials(f"id{len(issued)}", "secret", f"token+/{len(issued)}="))
        server.set_credentials(issued[-1].access_key_id, "secret", issued[-1].session_token)

    rotate()
    config, data = config_for(server, credentials=lambda: issued[-1]), random_bytes(20 * MIB)
    with tb.open(f"{scheme}://bucket/k", "wb", config=config) as file:
        file.write(data[: 10 * MIB])
        rotate()
        file.write(data[10 * MIB :])
    with tb.open(f"{scheme}://bucket/k", config=config) as file:
        first = file.read(10)
        rotate()
        assert first + file.read() == data


@pytest.mark.parametrize(
    ("code", "most_issued", "most_sent"),
    [("AccessDenied", 2, 7), ("SignatureDoesNotMatch", 25, 25)],
)
def test_a_denial_is_final_though_new_keys_keep_coming(server, code, most_issued, most_sent):
    issued = []

    def issue():  # as when a role is assumed
        issued.append(tb.Credentials(f"id{len(issued)}", "secret"))
        server.set_credentials(issued[-1].access_key_id, "secret")
        return issued[-1]

    server.inject(Fault("refuse", code=code, times=None))
    config = config_for(server, credentials=issue)
    for _ in range(3):
        with pytest.raises(tb.AccessError, match=code):
            tb.open("s3://bucket/k", config=config)
    assert len(issued) <= most_issued
    assert len(server.take_log()) <= most_sent


def test_revoked_keys_are_replaced_though_the_store_only_denies(server):
    server.put({"k": b"data"})
    server.set_credentials("revoked", "secret")
    server.inject(Fault("refuse", code="AccessDenied"))
    keys = iter([tb.Credentials("revoked", "secret"), KEYS])
    write("s3://bucket/k", b"new", config_for(server, credentials=lambda: next(keys)))
    assert KEYS.access_key_id in server.take_log()[-1].headers["authorization"]


def test_file_that_is_rewritten_only_after_the_keys_expire(server, home):
    path, config = home / ".baidubce/credentials", tb.StoreConfig(endpoint=server.endpoint)
    server.put({"k": b"data"})
    server.set_credentials("old", "secret")
    server.set_credentials("new", "secret")
    save(path, "[Defaults]\nAk=old\nSk=secret")
    assert read("bos://bucket/k", config) == b"data"
    server.set_credentials("old", "secret", expired=True)
    save(path, "[Defaults]\nAk=ne")
    threading.Timer(0.3, save, [path, "[Defaults]\nAk=new\nSk=secret"]).start()
    assert read("bos://bucket/k", config) == b"data"


def test_keys_are_renewed_before_they_expire():
    def issue():
        expiry = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(seconds=2)
        return tb.Credentials(f"id{time.monotonic()}", "secret", expires_at=expiry)

    source = CredentialSource("s3", tb.StoreConfig(credentials=issue))
    first = source.current()
    time.sleep(1.1)
    assert source.current() != first


def test_files_need_neither_torch_nor_botocore(server):
    source = """
        import sys, torchbucket as tb
        with tb.open("s3://bucket/k", "w") as file:
            file.write("text")
        print(sorted({"torch", "numpy", "botocore"} & set(sys.modules)))
    """
    assert run_python(script(source), server) == "[]\n"
    assert server.get("k") == b"text"
