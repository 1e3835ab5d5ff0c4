"""The `tidegate` command."""

import sys


def main(arguments: list[str] | None = None) -> int:
    try:
        from .commands import run

        return run(arguments)
    except ModuleNotFoundError as error:
        print(f"tidegate: this needs the package {error.name}; install tidegate[cli]", file=sys.stderr)
        return 2
