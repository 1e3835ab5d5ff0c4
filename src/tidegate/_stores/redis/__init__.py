"""The Redis store. redis-py makes the connections; requests then bypass it, because it may send one twice."""

try:
    import hiredis  # noqa: F401
    import redis  # noqa: F401
except ImportError as error:
    raise ImportError(f"a Redis store needs the package {error.name}: install tidegate[redis]") from None

from .settings import from_client, from_url
from .store import redis_settings

__all__ = ["from_client", "from_url", "redis_settings"]
