"""The `tidegate` command."""

import sys


def main(arguments: list[str] | None = None) -> int:
    try:
        from .commands import run

        return run(arguments)
    except ModuleNotFoundError as error:
        extras = "tidegate[cli], or tidegate[server] if you need no replay"
        print(f"tidegate: this needs the package {error.name}; install {extras}", file=sys.stderr)
        return 2
