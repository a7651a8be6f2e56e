"""Adds to the manual's site what it links to outside docs/: the changelog and the examples."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    for path in [ROOT / "CHANGELOG.md", *ROOT.glob("examples/*/*.*")]:
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\(\.\./(?=(\.\./)?(examples/|CHANGELOG))", "](", markdown)
