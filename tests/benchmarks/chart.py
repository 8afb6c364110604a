"""Draws docs/performance.svg from the tables of docs/performance.md. Run it after editing those."""

import math
import re
from html import escape
from pathlib import Path
from statistics import geometric_mean

DOCS = Path(__file__).resolve().parents[2] / "docs"
# Each row of the chart: its label, the heading of its table, and the index of its column.
ROWS = [
    ("Models, against the faster engine", "Exported models", 4),
    ("Array programs, against JAX", "Array programs", 3),
    ("Training, against PyTorch", "Training", 4),
    ("FFT and LAPACK, against the faster", "Transforms and factorisations", 4),
    ("Chat example, against llama.cpp", "Language models", 3),
    ("torch.compile, against eager PyTorch", "PyTorch models", 3),
    ("Small calls, against NumPy", "Small calls", 2),
    ("Small calls, against PyTorch", "Small calls", 3),
    ("Kernels at 4M, against the faster", "Kernels", 2),
    ("Kernels at 64K, against the faster", "Kernels", 4),
    ("Other kernels, against the faster", "Other kernels", 2),
    ("Gradients and modes, against PyTorch", "Gradients and Python modes", 3),
]
TICKS = [0.5, 1, 2, 4, 8, 16, 32]
LEFT, RIGHT, WIDTH, TOP, ROW_HEIGHT = 270, 730, 800, 44, 34


def ratios(page, heading, column):
    """The cases of the first table under a heading, each with its ratio."""
    section = re.split(rf"^#+ {heading}\n", page, flags=re.MULTILINE)[1]
    lines = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in lines[2:]]
    return {row[0]: float(row[column][:-1]) for row in rows if row[column].endswith("x")}


def place(ratio):
    share = math.log(ratio / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return round(LEFT + min(max(share, -0.02), 1.02) * (RIGHT - LEFT), 1)


def text(x, y, anchor, words):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def draw_row(y, label, cases):
    yield text(LEFT - 16, y + 4, "end", label)
    for index, (case, ratio) in enumerate(cases.items()):
        colour = "#1f6feb" if ratio >= 1 else "#d1242f"
        height = y + (index * 7 % 17 - 8 if len(cases) > 8 else 0)  # So that few dots hide others.
        dot = f'cx="{place(ratio)}" cy="{height}" r="4" fill="{colour}" opacity="0.6"'
        yield f"<circle {dot}><title>{escape(case)}: {ratio}x</title></circle>"
    mean = geometric_mean(cases.values())
    yield f'<path d="M{place(mean)} {y - 12}v24" stroke="black" stroke-width="2"/>'
    yield text(WIDTH - 10, y + 4, "end", f"{mean:.2f}x")


def draw(page):
    bottom = TOP + ROW_HEIGHT * len(ROWS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 28}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(
            WIDTH // 2, 24, "middle", "Times as fast: a dot for each case, and a bar for the mean"
        ),
    ]
    for tick in TICKS:
        colour = "#555" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{place(tick)} {TOP}V{bottom}" stroke="{colour}"/>')
        parts.append(text(place(tick), bottom + 18, "middle", f"{tick}x"))
    for index, (label, heading, column) in enumerate(ROWS):
        y = TOP + ROW_HEIGHT * index + ROW_HEIGHT // 2
        parts += draw_row(y, label, ratios(page, heading, column))
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(draw((DOCS / "performance.md").read_text()))
