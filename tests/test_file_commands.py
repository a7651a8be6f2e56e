"""ls, cp, rm, cat and doctor."""

import os
import re

import pytest
from typer.testing import CliRunner

import torchbucket as tb
from support import (
    KEYS,
    environment_for,
    free_port,
    make_tree,
    run_python,
    script,
    started,
    tree_of,
)
from torchbucket.cli._main import app
from torchbucket.testing import Fault

FILES = {
    "d/a": b"\xff\0",
    "d/sub/b": b"12",
    "d/sub/c.log": b"",
    "d/two\nlines\x1b": b"",
    "d_old/x": b"",
}


@pytest.fixture(autouse=True)
def _bucket(server, monkeypatch):
    monkeypatch.setattr(os, "environ", environment_for(server))
    server.put(FILES)


def command(line, code=0):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def test_ls(server, tmp_path):
    server.configure(page_size=2)
    for root in ("bos://bucket", make_tree(tmp_path, FILES)):
        assert command(f"ls {root}/d").stdout == "a\nsub/\ntwo\\nlines\\x1b\n"
        assert command(f"ls -r {root}/d/").stdout == "a\nsub/b\nsub/c.log\ntwo\\nlines\\x1b\n"
        for name in ("sub", "sub/b"):
            assert re.match(
                r" +2  20\d\d-\d\d-\d\d [\d:]{8}  b\n", command(f"ls -l {root}/d/{name}").stdout
            )
        with pytest.raises(tb.NotFoundError):
            command(f"ls {root}/d/su")


def test_the_file_commands_and_jobs_load_no_heavy_package(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = """
        import sys, torchbucket as tb
        from torchbucket.cli._main import app
        for line in ["ls s3://bucket/d", "cp s3://bucket/d out", "doctor --read-only s3://bucket/d"]:
            app(line.split(), standalone_mode=False)
        tb.prepare(data="s3://bucket/d/sub")
        assert not (heavy := {"torch", "numpy", "botocore"} & set(sys.modules)), heavy
    """
    run_python(script(source), server, TMPDIR=str(tmp_path))


def test_cp_and_cat(tmp_path):
    assert command(f"cp -n s3://bucket/d {tmp_path} --include *b").stdout == (
        f"s3://bucket/d/sub/b -> {tmp_path}/sub/b\nWould copy 1 file (2 bytes); 0 unchanged\n"
    )
    assert command(f"cp -r s3://bucket/d {tmp_path}").stdout.startswith(
        "Copied 4 files (4 bytes) in"
    )
    assert command(f"cat s3://bucket/d/a {tmp_path}/sub/b").stdout_bytes == b"\xff\x0012"


def test_cp_has_one_line_for_each_cause(server, tmp_path):
    server.put({f"d/../{number}": b"" for number in range(15)})
    server.put({f"d/secret {number}": b"1" for number in range(40)})
    server.inject(Fault("refuse", "get", key="secret", code="AccessDenied", times=None))
    with started(["-m", "torchbucket", "cp", "s3://bucket/d", tmp_path], server) as process:
        lines = process.communicate()[0].splitlines()
    assert (process.returncode, len(lines), len(tree_of(tmp_path))) == (1, 3, 4)
    assert lines[0] == "Error: 55 of the files could not be copied"
    assert re.match(r"40 files \(s3://bucket/d/secret .*AccessDenied.*permissions$", lines[1])
    assert re.match(r"15 files \(s3://bucket/d/\.\./0, .*outside the destination$", lines[2])


def test_cp_names_a_file_size_limit(server, tmp_path):
    server.put({"d/large": bytes(5000)})
    source = f"""
        import resource, sys
        from torchbucket.cli import main
        import torchbucket.storage
        sys.dont_write_bytecode = True
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        sys.argv[1:] = ["cp", "s3://bucket/d", "{tmp_path}"]
        main()
    """
    with started(script(source), server) as process:
        output = process.communicate()[0]
    assert re.search(r"file size limit of 4,096 bytes.*ulimit -f", output)
    assert "again" not in output
    assert len(tree_of(tmp_path)) == 4


def test_rm(server):
    for line, message in [("s3://bucket/d", "--recursive"), ("-r s3://bucket/", "--whole-bucket")]:
        with pytest.raises(tb.ConfigError, match=message):
            command(f"rm {line}")
    assert command("rm -rn s3://bucket/d/sub").stdout.endswith("c.log\nWould remove 2 files\n")
    assert len(server.keys()) == 5
    command("rm s3://bucket/d/a")
    assert command("rm -r s3://bucket/d --exclude *.log").stdout == "Removed 2 files\n"
    assert server.keys() == ["d/sub/c.log", "d_old/x"]


def test_rm_follows_no_link(tmp_path):
    (make_tree(tmp_path, FILES) / "d/link").symlink_to(tmp_path / "d_old")
    with pytest.raises(tb.ConfigError, match="is a link"):
        command(f"rm -r {tmp_path}/d/link/")
    command(f"rm -r {tmp_path}/d")
    assert (os.listdir(tmp_path), list(tree_of(tmp_path))) == (["d_old"], ["d_old/x"])


@pytest.mark.parametrize("scheme", ["bos", "obs", "s3"])
def test_doctor(server, scheme):
    server.configure(clock_offset_s=-3600, latency_s=0.02)
    text = command(f"doctor {scheme}://bucket/d").stdout
    assert re.search(rf"Endpoint +{server.endpoint}/bucket/ \(from \w*ENDPOINT", text)
    assert re.search(r"Credentials +LOOP\*+ \(from \w+_ACCESS_KEY_ID", text)
    assert text.count("permitted") == 5
    assert re.search(r"Clock +360\d s ahead.*\n +-> .*set the clock", text)
    assert int(re.search(r"Latency +(\d+) ms", text)[1]) >= 20
    assert re.search(r"Upload +[\d.,]+ .iB/s.*\nDownload +[\d.,]+ .iB/s", text)
    assert KEYS.access_key_id not in text
    assert KEYS.secret_access_key not in text
    assert (server.keys(), server.uploads()) == (sorted(FILES), [])


def test_doctor_says_what_to_change(server):
    command("doctor --read-only s3://bucket/d")
    assert not {"put", "delete"} & {request.operation for request in server.take_log()}
    assert "Check the bucket's name" in command("doctor s3://wrong", 1).stdout
    nowhere = f"--endpoint http://127.0.0.1:{free_port()}"
    assert "Check the endpoint" in command(f"doctor s3://bucket {nowhere}", 1).stdout
    server.inject(Fault("error", "create_upload", times=None))
    command("doctor s3://bucket/d", 1)
    assert server.keys() == sorted(FILES)
    os.environ["OBS_SECRET_ACCESS_KEY"] = "wrong-secret"
    assert re.search(r"List +refused\n.*Check the keys", command("doctor obs://bucket", 1).stdout)
    del os.environ["BCE_ACCESS_KEY_ID"], os.environ["BCE_SECRET_ACCESS_KEY"]
    assert "Looked in: ~/.baidubce" in command("doctor bos://bucket", 1).stdout
