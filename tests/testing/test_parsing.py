import pytest

from support import run_python, script
from torchbucket.testing._parsing import Parser

STREAM = (
    b"PUT /b/a%20b?x=1&y HTTP/1.1\r\nContent-Length: 4\r\nExpect: 100-continue\r\n\r\n\r\n\r\n"
    b"PUT /c HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2;e\r\nab\r\n1\r\nc\r\n0\r\nT: 1\r\n\r\n"
    b"GET / HTTP/1.1\r\nHost: h:1\r\n\r\n"
)


@pytest.mark.parametrize("size", [1, 2, 7, len(STREAM)])
def test_requests_are_the_same_however_they_arrive(size):
    parser = Parser((written := []).append)
    found = [r for at in range(0, len(STREAM), size) for r in parser.feed(STREAM[at : at + size])]
    assert [(r.method, r.path, r.query, r.body) for r in found] == [
        ("PUT", "/b/a b", {"x": "1", "y": ""}, b"\r\n\r\n"),
        ("PUT", "/c", {}, b"abc"),
        ("GET", "/", {}, b""),
    ]
    assert found[2].headers == {"host": "h:1"}
    assert written == [b"HTTP/1.1 100 Continue\r\n\r\n"]


def test_the_server_runs_without_uvloop(server, tmp_path):
    (tmp_path / "uvloop.py").write_text("print('no uvloop', flush=True); raise ImportError")
    source = f"""
        import os, torchbucket as tb
        from support import config_for, read, write
        from torchbucket.testing import Server
        os.environ["PYTHONPATH"] = {str(tmp_path)!r}
        with Server(latency_s=0.01) as server:
            write("s3://bucket/a", data := os.urandom(20 << 20), config_for(server))
            assert read("s3://bucket/a", config_for(server)) == data
    """
    assert "no uvloop" in run_python(script(source), server)
