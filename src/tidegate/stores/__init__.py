"""Where state is kept. A store adds atomicity, a clock and expiry to the kernels."""

from ._base import Store
from ._open import open_store

__all__ = ["Store", "open_store"]
