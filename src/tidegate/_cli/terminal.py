"""What the commands show on a terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import Progress, ProgressColumn
from rich.table import Column, Table
from rich.text import Text


def printable(text: str) -> str:
    """Text from outside, with nothing left in it that a terminal would obey."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def show_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A column of names, and then columns of figures."""
    columns = [
        Column(title, justify="right" if place else "left", overflow="fold") for place, title in enumerate(titles)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)


def progress(*columns: str | ProgressColumn) -> Progress:
    """On standard error, and only if that is a terminal."""
    console = Console(stderr=True)
    return Progress(*columns, console=console, disable=not console.file.isatty(), transient=True, redirect_stdout=False)
