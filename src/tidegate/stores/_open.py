from .._numbers import quote
from ._base import Store
from ._memory import open_memory


def open_store(url: str) -> Store:
    """The store at that URL, as an object that several limiters can share."""
    if not isinstance(url, str):
        raise TypeError(f"a store must be a URL or a Store, not {type(url).__name__}")
    scheme, separator, rest = url.partition("://")
    if separator and scheme.lower() == "memory":
        return open_memory(rest)
    raise ValueError(f"unknown store {quote(scheme)}; use memory://")
