"""What the commands that take a while share: progress, and files of results."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from starsd_vllm.errors import StarSDError

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

# Between two lines of progress, where there is no terminal for a bar.
LINE_INTERVAL_S = 5.0


def check_writable(*paths: str | None, inputs: Sequence[str] = ()) -> None:
    for path in (each for each in paths if each and each != "-"):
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
    if path == "-":
        print(json.dumps(results, indent=1))
    elif path:
        write(path, json.dumps(results, indent=1) + "\n")


def console_beside(json_path: str | None) -> Console:
    """It leaves standard output to the JSON, if that goes there."""
    from rich.console import Console

    return Console(stderr=json_path == "-", highlight=False, markup=False, emoji=False)


@contextlib.contextmanager
def progress_bars() -> Iterator[Callable[[str], Callable[[float], None]]]:
    """Yields a function that names a stage. Its result is told the part of that which is done."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    due_at = 0.0
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bars:

        def new_bar(label: str) -> Callable[[float], None]:
            task = bars.add_task(label, total=1, start=False)

            def advance(part: float) -> None:
                nonlocal due_at
                if console.is_terminal:
                    bars.start_task(task)
                    bars.update(task, completed=part)
                elif (now := time.monotonic()) >= due_at:
                    due_at = now + LINE_INTERVAL_S
                    print(f"{label}: {min(part, 1):.0%} done", file=sys.stderr)

            return advance

        yield new_bar


def table_of(rows: Sequence[Sequence[str]]) -> Table:
    """The first row has the titles."""
    from rich import box
    from rich.table import Table

    table = Table(*rows[0], box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    for row in rows[1:]:
        table.add_row(*row)
    return table
