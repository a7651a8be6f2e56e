"""The examples in the README and the docs run as they stand."""

import io
import re
import shlex

import pytest
from PIL import Image

from support import TESTS, run_python

PAGES = [TESTS.parent / "README.md", *sorted((TESTS.parent / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples(page, server, tmp_path, monkeypatch):
    Image.new("RGB", (40, 30)).save(photo := io.BytesIO(), "JPEG")
    server.put({f"flowers/{n % 2}/{n}.jpg": photo.getvalue() for n in range(20)})
    monkeypatch.chdir(tmp_path)
    given = "dataset = range(3)\n"  # what the migration page takes the reader to have
    (tmp_path / "example.py").write_text(given + "\n".join(blocks(page, "python")))
    (tmp_path / "config.toml").write_text("".join(blocks(page, "toml")[:1]))
    run_python(["example.py"], server)
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("torchbucket "):
            run_python(["-m", *shlex.split(line, comments=True)], server)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
