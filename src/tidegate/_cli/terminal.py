"""What the commands show. All text goes through `printable`, and none is read as markup."""

import math
from collections.abc import Container, Sequence

from rich import box
from rich.console import Console
from rich.progress import Progress, ProgressColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from .._core.numbers import printable


def console() -> Console:
    found = Console()
    return found if found.is_terminal else Console(width=1000)


def say(*lines: str, wrap: bool = True) -> None:
    output = console()
    for text in lines:
        output.print(line(text), soft_wrap=not (wrap and output.is_terminal))


def line(text: str) -> Text:
    return Text(printable(text))


def time_span(seconds: float) -> str:
    """In its two largest units, rounded up to a second."""
    if seconds == math.inf:
        return "ever"
    left = math.ceil(seconds)
    parts: list[str] = []
    for unit, size in {"d": 86400, "h": 3600, "min": 60, "s": 1}.items():
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count} {unit}" if count else "")
    return " ".join(parts[:2]).strip() or "0 s"


def show_table(rows: Sequence[Sequence[str]], text_columns: Container[int] = (0,)) -> None:
    console().print(table(rows, text_columns))


def table(rows: Sequence[Sequence[str]], text_columns: Container[int] = (0,)) -> Table:
    """Titles, and then rows of text and figures."""
    columns = [
        Column(Text(title), justify="left" if place in text_columns else "right", overflow="fold")
        for place, title in enumerate(rows[0])
    ]
    made = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows[1:]:
        made.add_row(*map(line, row))
    return made


def progress(*columns: str | ProgressColumn) -> Progress:
    """With one task. It is shown on standard error, and only if that is a terminal."""
    errors = Console(stderr=True)
    shown = Progress(*columns, TimeElapsedColumn(), console=errors, transient=True, redirect_stdout=False)
    shown.disable = not errors.file.isatty()
    shown.add_task("", total=None)
    return shown
