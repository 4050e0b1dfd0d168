"""How the commands show their progress, lay out their text, and write their files of results."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from starsd_vllm.errors import StarSDError

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

# The first row of a table has the columns' titles. Any cell may take several lines.
Rows = Sequence[Sequence[str]]
# It takes the name of a stage of the work, and returns a function that is told what share is done.
NewBar = Callable[[str], Callable[[float], None]]

# Without a terminal, progress is printed as lines, with at least this long between two of them.
LINE_INTERVAL_S = 5.0
# Longer lines of prose are hard to read, however wide the terminal is.
PROSE_WIDTH = 80


def new_console(json_path: str | None = None) -> Console:
    """A console on standard output, or on standard error if the JSON goes to standard output."""
    from rich.console import Console

    return Console(stderr=json_path == "-", highlight=False, markup=False, emoji=False)


class Page:
    """Paragraphs and tables that fit a console's width, with an empty line between any two.

    Nothing is ever cut short, since a name that people see is one that they may need to type.
    """

    def __init__(self, console: Console, max_prose_width: int | None = PROSE_WIDTH) -> None:
        from rich.text import Text

        self.text: Text = Text()
        self._console = console
        self._width = console.width
        self._prose_width = min(self._width, max_prose_width or self._width)

    def heading(self, text: str) -> None:
        self.lines(self._wrapped(text), style="bold")

    def paragraphs(self, *texts: str) -> None:
        """Adds each text. One that has empty lines in it makes several paragraphs."""
        for text in texts:
            for paragraph in text.split("\n\n"):
                self.lines(self._wrapped(paragraph))

    def items(self, texts: Sequence[str], bullet: str = "") -> None:
        """Adds a list. The later lines of each item are indented."""
        self.lines([line for text in texts for line in self._wrapped(text, bullet, "  ")])

    def table(self, rows: Rows) -> None:
        """Adds a table of at least one row. Its first column names each row.

        If it is too wide, its columns move closer together. If that is not enough, each name that
        is too long gets a line to itself, as in the output of `df`.
        """
        widths = _column_widths(rows)
        gap = 2 if self.has_room_for(rows) else 1
        free = self._width - sum(widths[1:]) - gap * len(widths[1:])
        widths[0] = min(widths[0], max(free, _width_of(rows[0][0])))
        is_right_aligned = [False, *map(_has_figures, list(zip(*rows[1:], strict=True))[1:])]

        def line_of(cells: Sequence[str]) -> str:
            padded = []
            for cell, width, is_right in zip(cells, widths, is_right_aligned, strict=True):
                padding = " " * (width - _width_of(cell))
                padded.append(padding + cell if is_right else cell + padding)
            return (" " * gap).join(padded).rstrip()

        lines = [line_of(cells) for cells in _single_lines(rows[0], at_bottom=True)]
        lines.append(line_of(["-" * width for width in widths]))
        for name, *cells in rows[1:]:
            if _width_of(name) > widths[0]:
                lines.append(name)
                name = ""
            if name or any(cells):
                lines += map(line_of, _single_lines([name, *cells], at_bottom=False))
        self.lines(lines)

    def has_room_for(self, rows: Rows) -> bool:
        """Whether a table fits, with two spaces between its columns."""
        widths = _column_widths(rows)
        return sum(widths) + 2 * len(widths[1:]) <= self._width

    def lines(self, lines: Sequence[str], style: str = "") -> None:
        """Adds lines just as they are."""
        if not lines:
            return
        if self.text:
            self.text.append("\n\n")
        self.text.append("\n".join(lines), style)

    def print(self) -> None:
        # A command that is still too long must not be broken, or it could not be pasted.
        self._console.print(self.text, soft_wrap=True)

    def _wrapped(self, text: str, first_indent: str = "", later_indent: str = "") -> list[str]:
        return textwrap.wrap(
            text,
            self._prose_width,
            initial_indent=first_indent,
            subsequent_indent=later_indent,
            break_long_words=False,
            break_on_hyphens=False,
        )


def _has_figures(column: Sequence[str]) -> bool:
    return all(cell[0] in "+-0123456789" for cell in column if cell)


def _column_widths(rows: Rows) -> list[int]:
    return [max(map(_width_of, column)) for column in zip(*rows, strict=True)]


def _width_of(cell: str) -> int:
    """The columns that a cell takes on a terminal, where some characters take two."""
    from rich.cells import cell_len

    return max(map(cell_len, cell.split("\n")))


def _single_lines(row: Sequence[str], *, at_bottom: bool) -> list[Sequence[str]]:
    """Splits a row into rows of one line each. Its shorter cells stand at the top or the bottom."""
    cells = [cell.split("\n") for cell in row]
    height = max(map(len, cells))
    padded = []
    for lines in cells:
        blanks = [""] * (height - len(lines))
        padded.append(blanks + lines if at_bottom else lines + blanks)
    return list(zip(*padded, strict=True))


def counted(count: int, noun: str) -> str:
    """A phrase such as "1 engine" or "2 engines"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


@contextlib.contextmanager
def progress_bars() -> Iterator[NewBar]:
    """Shows progress on standard error: as bars on a terminal, and otherwise as a few lines."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    next_line_at = 0.0
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bars:

        def new_bar(label: str) -> Callable[[float], None]:
            task = bars.add_task(label, total=1, start=False)

            def advance(share: float) -> None:
                nonlocal next_line_at
                if console.is_terminal:
                    bars.start_task(task)
                    bars.update(task, completed=share)
                elif time.monotonic() >= next_line_at:
                    next_line_at = time.monotonic() + LINE_INTERVAL_S
                    print(f"{label}: {min(share, 1):.0%} done", file=sys.stderr)

            return advance

        yield new_bar


def check_writable(*paths: str | None, inputs: Sequence[str] = ()) -> None:
    """Fails before the work begins if a file cannot be written, or is one of the `inputs`."""
    for path in paths:
        if not path or path == "-":
            continue
        if os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK):
            raise StarSDError(f"cannot write {path}: name a file in a folder that exists.")
        if os.path.realpath(path) in map(os.path.realpath, inputs):
            raise StarSDError(f"{path} is one of the logs. Name another file for the results.")


def write(path: str, text: str) -> None:
    try:
        Path(path).write_text(text, "utf-8")
    except OSError as error:
        raise StarSDError(f"cannot write {path}: {error.strerror}.") from None


def write_json(path: str | None, results: Any) -> None:
    """Writes to a file, or to standard output for "-", or nowhere for None."""
    if path == "-":
        print(json.dumps(results, indent=1))
    elif path:
        write(path, json.dumps(results, indent=1) + "\n")
