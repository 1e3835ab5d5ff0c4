"""Loads the C core, if it was built and is wanted."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import _core as core
    from ._core import Front

    NATIVE: bool
else:
    core = None
    if os.environ.get("TIDEGATE_PURE_PYTHON", "") in ("", "0"):
        try:  # noqa: SIM105
            from . import _core as core
        except ImportError:
            pass
    NATIVE = core is not None
    Front = core.Front if NATIVE else object

__all__ = ["NATIVE", "Front", "core"]
