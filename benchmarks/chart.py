"""Draw the README's table of speeds as docs/speed.svg: python benchmarks/chart.py"""

import re
from html import escape
from pathlib import Path

ROOT = Path(__file__).parent.parent
_ROW = re.compile(r"^\| (.+) \| (([\d,.]+) (.+)) \| ((.+): ([\d,.]+).*) \|$", re.MULTILINE)
_WIDTH, _LONGEST_BAR, _ROW_HEIGHT = 720, 400, 62
_OURS, _THEIRS = "#1f6feb", "#9aa4af"


def draw(readme):
    rows, shapes = _ROW.findall(readme), []
    for number, (work, our_text, ours, unit, their_text, _, theirs) in enumerate(rows):
        speeds = [float(figure.replace(",", "")) for figure in (ours, theirs)]
        if unit == "s":
            speeds = [1 / seconds for seconds in speeds]
        top = 44 + number * _ROW_HEIGHT
        shapes.append(_text(16, top, work.replace("`", ""), 'font-weight="600"'))
        bars = zip(speeds, (f"torchbucket: {our_text}", their_text), (_OURS, _THEIRS), strict=True)
        for place, (speed, label, colour) in enumerate(bars):
            length, y = max(2, round(_LONGEST_BAR * speed / max(speeds))), top + 7 + 17 * place
            shapes.append(f'<rect x="16" y="{y}" width="{length}" height="14" fill="{colour}"/>')
            shapes.append(_text(24 + length, y + 12, label))
    height = 32 + len(rows) * _ROW_HEIGHT
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
            'font-family="sans-serif" font-size="13" fill="#1f2328">',
            f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
            _text(16, 20, "A longer bar is faster. Each pair has its own scale.", 'fill="#59636e"'),
            *shapes,
            "</svg>\n",
        ]
    )


def _text(x, y, text, style=""):
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'


if __name__ == "__main__":
    (ROOT / "docs/speed.svg").write_text(draw((ROOT / "README.md").read_text()))
