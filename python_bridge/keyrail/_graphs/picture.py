"""Pictures of graphs: Graphviz source, and SVG with a layout of our own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from typing import Any, NamedTuple

from keyrail._graphs.nodes import Contents, Expression, Value

_LONGEST_LINE = 72
_MOST_BOXES = 5000
_FILLS = {
    "input": "#d6e8fa",
    "constant": "#e9e9e9",
    "call": "#ffffff",
    "view": "#e3f3df",
    "write": "#fde3cf",
    "return": "#d6e8fa",
}
# In pixels, for a monospace font of 12.
_CHARACTER, _LINE, _PADDING, _GAP, _ROW = 7.3, 15, 8, 14, 72


class _Box(NamedTuple):
    kind: str
    lines: list[str]
    sources: list[int]  # Earlier boxes, whose results it uses.


def printable(text: str) -> str:
    """Spells out control characters, which would act on a terminal or spoil a picture."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _leaves(term: Any) -> Iterator[Value | Expression]:
    """The values and the variables in a term."""
    pending, seen = [term], set()
    while pending:
        term = pending.pop()
        if isinstance(term, (list, tuple)):
            pending += reversed(term)
        elif isinstance(term, slice):
            pending += [term.step, term.stop, term.start]
        elif isinstance(term, (Value, Expression)) and term not in seen:
            seen.add(term)
            if isinstance(term, Expression) and term.operands:
                pending += term.operands
            else:
                yield term


def _declare(term: Value | Expression) -> str:
    if not isinstance(term, Value):
        return f"{term}: int"
    device = "" if term.device.type == "cpu" else f" @ {term.device}"
    return f"{term.name}: {term.dtype.name}[{', '.join(map(str, term.shape))}]{device}"


def _boxes(contents: Contents) -> list[_Box]:
    boxes: list[_Box] = []
    made_by: dict[Value | Expression, int] = {}

    def add(kind: str, lines: list[str], uses: Any, makes: Any) -> None:
        lines = [printable(line[: _LONGEST_LINE + 1]) for line in lines if line]
        lines = [s if len(s) <= _LONGEST_LINE else s[: _LONGEST_LINE - 3] + "..." for s in lines]
        sources = dict.fromkeys(made_by[term] for term in _leaves(uses) if term in made_by)
        for term in _leaves([makes, [made.shape for made in makes if isinstance(made, Value)]]):
            made_by.setdefault(term, len(boxes))
        boxes.append(_Box(kind, lines, list(sources)))

    for kind, terms in ("input", contents.inputs), ("constant", contents.constants):
        for term in terms:
            add(kind, [_declare(term)], (), [term])
    for node in contents.nodes:
        made = list(_leaves(node.results))
        kind = "write" if node.op.mutates else "view" if node.op.is_view else "call"
        add(kind, [repr(node), ", ".join(map(_declare, made))], node.args, made)
    add(
        "return", [f"return {', '.join(map(repr, contents.outputs))}".strip()], contents.outputs, ()
    )
    return boxes


def to_dot(contents: Contents) -> str:
    lines = [
        "digraph graph_ {",
        '  node [shape=box, style="filled,rounded", fontname="monospace"];',
    ]
    for i, box in enumerate(_boxes(contents)):
        # Graphviz expands backslashes and entities even in a quoted label.
        label = "\\n".join(
            escape(line.replace("\\", "\\\\"), quote=False).replace('"', '\\"')
            for line in box.lines
        )
        lines.append(f'  n{i} [label="{label}", fillcolor="{_FILLS[box.kind]}"];')
        lines += [f"  n{source} -> n{i};" for source in box.sources]
    return "\n".join([*lines, "}"])


@dataclass(eq=False)
class _Place:
    """Room in a row, for a box, or for a line that passes through it."""

    box: _Box | None
    width: float = 0
    x: float = 0  # Of its middle.
    above: list[_Place] = field(default_factory=list)
    below: list[_Place] = field(default_factory=list)

    def follow(self, other: _Place) -> None:
        self.above.append(other)
        other.below.append(self)

    @property
    def half_height(self) -> float:
        return (_LINE * (len(self.box.lines) if self.box else 2) + _PADDING) / 2


def _levels(boxes: list[_Box]) -> list[int]:
    """Each box goes below what it uses, and then sinks to just above its first user."""
    levels: list[int] = []
    for box in boxes:
        levels.append(max((levels[source] + 1 for source in box.sources), default=0))
    levels[-1] = max(levels[:-1], default=-1) + 1
    first_user: dict[int, int] = {}
    for i in reversed(range(len(boxes))):
        levels[i] = first_user.get(i, levels[i] + 1) - 1
        for source in boxes[i].sources:
            first_user[source] = min(first_user.get(source, levels[i]), levels[i])
    return levels


def _rows(boxes: list[_Box]) -> list[list[_Place]]:
    levels = _levels(boxes)
    rows: list[list[_Place]] = [[] for _ in range(levels[-1] + 1)]
    courses: list[list[_Place]] = []  # For each box: itself, and its line in the rows below.
    for box, level in zip(boxes, levels, strict=True):
        place = _Place(box, max(map(len, box.lines)) * _CHARACTER + 2 * _PADDING)
        rows[level].append(place)
        courses.append([place])
        for source in box.sources:
            course = courses[source]
            while levels[source] + len(course) < level:
                passing = _Place(None)
                passing.follow(course[-1])
                rows[levels[source] + len(course)].append(passing)
                course.append(passing)
            place.follow(course[level - levels[source] - 1])
    return rows


def _arrange(row: list[_Place], downwards: bool) -> None:
    """Puts each place as near to the middle of its neighbours as the others allow."""
    wanted = {}
    for place in row:
        neighbours = (place.above if downwards else place.below) or [place]
        wanted[place] = sum(other.x for other in neighbours) / len(neighbours)
    row.sort(key=wanted.__getitem__)
    # Places that would collide move as a group: [the sum of the shifts that they want, count].
    groups: list[list[float]] = []
    edge = 0.0
    for place in row:
        place.x = edge + place.width / 2
        edge += place.width + _GAP
        groups.append([wanted[place] - place.x, 1])
        while len(groups) > 1 and groups[-2][0] / groups[-2][1] > groups[-1][0] / groups[-1][1]:
            total, count = groups.pop()
            groups[-1] = [groups[-1][0] + total, groups[-1][1] + count]
    shifts = [total / count for total, count in groups for _ in range(int(count))]
    for place, shift in zip(row, shifts, strict=True):
        place.x += shift


def _draw(place: _Place, y: float) -> Iterator[str]:
    x, top = place.x, y - place.half_height
    for other in place.above:
        start, middle = y - _ROW + other.half_height, y - _ROW / 2
        end = 'marker-end="url(#arrow)"' if place.box else ""
        yield (
            f'<path d="M{other.x:.0f} {start:.0f}C{other.x:.0f} {middle:.0f} {x:.0f} {middle:.0f} '
            f'{x:.0f} {top:.0f}{"" if place.box else f"v{2 * place.half_height:.0f}"}" '
            f'fill="none" stroke="#777" {end}/>'
        )
    if place.box is None:
        return
    yield (
        f'<rect x="{x - place.width / 2:.0f}" y="{top:.0f}" width="{place.width:.0f}" rx="5" '
        f'height="{2 * place.half_height:.0f}" fill="{_FILLS[place.box.kind]}" stroke="#555"/>'
    )
    for i, line in enumerate(place.box.lines):
        position = f'x="{x:.0f}" y="{top + _LINE * (i + 1):.0f}"'
        yield f'<text {position} fill="{"#666" if i else "#000"}">{escape(line)}</text>'


def to_svg(contents: Contents) -> str:
    if len(contents.nodes) > _MOST_BOXES:
        raise ValueError(f"to_svg: {len(contents.nodes)} nodes are too many to draw; use to_dot()")
    rows = _rows(_boxes(contents))
    for downwards in (True, False, True, False):
        for row in rows if downwards else reversed(rows):
            _arrange(row, downwards)
    places = [place for row in rows for place in row]
    left = min(place.x - place.width / 2 for place in places) - _GAP
    width = max(place.x + place.width / 2 for place in places) + _GAP - left
    size = f'width="{width:.0f}" height="{_ROW * len(rows)}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="{left:.0f} 0 {width:.0f} '
        f'{_ROW * len(rows)}" font-family="monospace" font-size="12" text-anchor="middle">',
        '<marker id="arrow" refX="7" refY="3" markerWidth="7" markerHeight="6" orient="auto">'
        '<path d="M0 0L7 3L0 6z" fill="#777"/></marker>',
        f'<rect x="{left:.0f}" {size} fill="#fff"/>',
    ]
    for level, row in enumerate(rows):
        parts += [part for place in row for part in _draw(place, _ROW * (level + 0.5))]
    return "\n".join([*parts, "</svg>"])
