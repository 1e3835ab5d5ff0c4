"""Policy files: reading one, finding the rules that match a request, and following the file's changes."""

from .policy import Policy

__all__ = ["Policy"]
