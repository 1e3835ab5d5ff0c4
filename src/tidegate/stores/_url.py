"""The options in a store's URL."""

from collections.abc import Callable
from typing import Any

from .._numbers import quote


def read_options(query: str, **readers: Callable[[str], Any]) -> dict[str, Any]:
    """The options that the query gives, each converted by the reader of its name."""
    if not query:
        return {}
    from urllib.parse import parse_qsl

    options = {}
    for name, text in parse_qsl(query, keep_blank_values=True):
        if name not in readers:
            raise ValueError(f"the store has no option {quote(name)}; it takes {', '.join(readers)}")
        try:
            options[name] = readers[name](text)
        except ValueError as error:
            raise ValueError(f"bad store option {name}={quote(text)}: {error}") from None
    return options
