"""Where state is kept. A store adds atomicity, a clock and expiry to the kernels."""

from .base import Outage, Store
from .opening import open_store, remove_store

__all__ = ["Outage", "Store", "open_store", "remove_store"]
