"""The parts of a page, and their form in a terminal."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len

from trialweave_protocol.text import printable


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Points:
    items: Sequence[str]
    fold: str = ""  # the title under which they are folded away, if they are


@dataclass(frozen=True)
class Grid:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    figures: bool = False  # whether every column but the first holds numbers
    folded: bool = False  # too much detail for a first reading


Block = str | Heading | Points | Grid


def as_text(blocks: Iterable[Block], unfold: bool = False) -> str:
    return "\n".join(line for block in blocks for line in _lines(block, unfold)).strip("\n")


def _lines(block: Block, unfold: bool) -> Iterator[str]:
    match block:
        case Heading(text):
            yield from ("", line := _line(text), "-" * min(cell_len(line), 100))
        case Points(fold=title) if title and not unfold:
            yield f"{_line(title)}: add --in-full."
        case Points(items, title):
            yield from [f"{_line(title)}:"] * bool(title)
            yield from (f"  - {_line(item)}" for item in items)
        case Grid(title, folded=True) if not unfold:
            yield from ("", f"{_line(title)}: add --in-full.")
        case Grid():
            yield from ("", *[_line(block.title)] * bool(block.title), *_table(block))
        case _:
            yield _line(block)


def _table(grid: Grid) -> Iterator[str]:
    rows = [[_line(cell) for cell in row] for row in (grid.header, *grid.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = (
            gap + cell if grid.figures and place else cell + gap
            for place, (cell, gap) in enumerate(zip(row, gaps, strict=True))
        )
        yield "  ".join(cells).rstrip()


def _line(text: str) -> str:
    """A line break in a name must not pass for another row."""
    return printable(text).replace("\n", "\\n")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
