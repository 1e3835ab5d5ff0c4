"""What the commands show on a terminal."""

from rich.console import Console
from rich.progress import Progress, ProgressColumn


def printable(text: str) -> str:
    """Text from outside, with nothing left in it that a terminal would obey."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def progress(*columns: str | ProgressColumn) -> Progress:
    """On standard error, and only if that is a terminal."""
    console = Console(stderr=True)
    return Progress(*columns, console=console, disable=not console.file.isatty(), transient=True, redirect_stdout=False)
