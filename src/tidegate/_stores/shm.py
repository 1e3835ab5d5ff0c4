"""The shared-memory store: finds, checks or creates the file whose table `_native/shm.c` works on."""

from __future__ import annotations

import errno
import os
import re
import struct
import sys
import tempfile
import zlib
from collections.abc import Sequence
from functools import partial

from .._core.clock import ManualClock, monotonic_ns, wall_now
from .._core.errors import StoreError
from .._core.limits import LimitSet
from .._core.messages import Command, Result
from .._core.numbers import LAST_INSTANT
from .._native import NATIVE, extension
from .._runtime.log import log
from .._runtime.runtime import Runtime
from .base import BlobChange, Blocked, Capabilities, FastPath, Occupancy, Outage, Settings
from .memory import warn_of_shortage
from .shared import SharedStore
from .shm_files import BlobFolder, draft_of, open_private, publish
from .url import DEFAULT_TIMEOUT, StoreUrl, read_timeout, shown

FOLDER = "/dev/shm"
_MOST_DEFAULT_SIZE = 10**9  # The directory and the bitmap, which are there from the start, take 0.3% of it.
_MOST_FIXED_SIZE = 4 * 10**6  # A table that grows would start at about as much.
_LEAST_SIZE, _MOST_SIZE = 64 * 10**3, 64 * 10**9
_CREATION_TIMEOUT = 30  # Seconds to wait for another process that is creating the same store.

# Magic, version, the layout of a mutex, size, clock anchor, seed. A CRC-32 of these follows.
_HEADER = struct.Struct("<12sI32sQq16s")
_MAGIC = b"tidegate-shm"
_FIXED, _GROWING = 1, 2  # The versions.
_END_AT = 1024  # Where a table that grows notes how far it has.


def shm_settings(url: StoreUrl) -> Settings:
    """No prefetch even where it is kept in SQLite, so that the decisions are the same."""
    options = url.read(size=_read_size, timeout=read_timeout)
    arguments = url.path, path_of(url.path), options.get("size"), options.get("timeout", DEFAULT_TIMEOUT)
    return Settings(_open, arguments, Capabilities(shared=True, prefetch=False))


def _open(name: str, path: str, size: int | None, timeout: float) -> SharedStore:
    """Both kinds take the same path, so that on one host they cannot count apart under one name."""
    if NATIVE and hasattr(extension, "shm_table") and _has_folder() and not os.path.isdir(path):
        return ShmStore(name, path, size, timeout)
    from .sqlite import PortableShmStore

    return PortableShmStore(name, path, timeout)


class ShmStore(SharedStore):
    def __init__(self, name: str, path: str, size: int | None, timeout: float) -> None:
        super().__init__(f"shm://{name}", timeout)
        self._path = path
        self._blobs = BlobFolder(path)
        self.is_new_file = not os.path.lexists(path)
        try:
            if self.is_new_file:
                _create(path, size or _default_size())
            with open(open_private(path), "rb", buffering=0) as file:
                self._attach(file.fileno(), size)
        except OSError as error:
            raise StoreError(f"cannot open {self.label}: {_explain(error)}") from None

    def _attach(self, descriptor: int, wanted_size: int | None) -> None:
        self._header = _read_header(descriptor, self._path)
        grows, size, seed, anchor = self._header
        cure = f"call remove_store() on it, and open it with a ?size= above its {size:,} bytes"
        cure += f", or enlarge {FOLDER} if that is full (docker --shm-size)" if grows else ", or with none"
        warn = partial(warn_of_shortage, self.label, cure)
        self._table = extension.shm_table(descriptor, grows, size, seed, anchor, False, warn)
        self.change_mark = memoryview(self._table).cast("q")
        if wanted_size not in (None, size):
            log().warning("%s keeps its size of %d bytes until remove_store() is called on it", self.label, size)

    async def execute(self, runtime: Runtime, command: Command) -> Sequence[Result]:
        try:
            return self._table.visit(command.operation, command.calls, command.clock)
        except TimeoutError:  # A lock is taken, so the call has to wait.
            pass
        return await super().execute(runtime, command)

    def _attempt(self, command: Command) -> Sequence[Result]:
        try:
            return self._table.visit(command.operation, command.calls, command.clock, self.timeout)
        except TimeoutError:
            raise Outage(f"a lock was held for over {self.timeout:g} s, as by a stopped process") from None

    def fast_path(self, limits: LimitSet, clock: ManualClock | None, blocked: Blocked) -> FastPath:
        return extension.FastPath(self._table, limits, clock, blocked.keys, blocked.store_mark, blocked.seen_mark)

    # Once it has been replaced, the folder under its name is another store's.
    def read_blobs(self, names: Sequence[str]) -> list[bytes | None]:
        return [None] * len(names) if self.is_replaced() else self._blobs.read(names)

    def update_blob(self, name: str, change: BlobChange, durable: bool = False) -> None:
        if self.is_replaced():
            raise Outage(f"{self.label} has been removed")
        self._blobs.update(name, change, self.timeout)

    def occupancy(self) -> Occupancy | None:
        return None if self.is_replaced() else Occupancy(*self._table.occupancy())

    def is_replaced(self) -> bool:
        """It goes by the header, whose seed is random. A truncated file keeps its inode, and using it is a SIGBUS."""
        try:
            with open(open_private(self._path), "rb", buffering=0) as file:
                return _read_header(file.fileno(), self._path) != self._header
        except (OSError, StoreError):
            return True


def remove(name: str) -> bool:
    path = path_of(name)
    try:
        if os.path.isdir(path):
            from .sqlite import PortableShmStore

            PortableShmStore.remove(path)
        else:
            os.unlink(path)
    except FileNotFoundError:
        return False
    except OSError as error:
        raise StoreError(f"cannot remove shm://{name}: {error}") from None
    finally:
        BlobFolder(path).remove()
    return True


def _default_size() -> int:
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4, _MOST_DEFAULT_SIZE)


def _read_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d{1,6})?) ?(?:([kmg])(i?))?b?", text.lower())
    size = int(float(match[1]) * (1024 if match[3] else 1000) ** " kmg".index(match[2] or " ")) if match else 0
    if not _LEAST_SIZE <= size <= _MOST_SIZE:
        raise ValueError("it must be from 64kB to 64GB, written like 32MB")
    return size


def path_of(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,100}", name):
        raise ValueError(f"shm:// needs a name of 1 to 100 letters, digits, '_', '.' or '-', not {shown(name)}")
    if _has_folder():
        return f"{FOLDER}/tidegate-{os.geteuid()}-{name}"
    # Windows has no user ids, and a temporary folder for each user. The checksum tells `Shop` from `shop` there.
    user = os.geteuid() if hasattr(os, "geteuid") else "user"
    return os.path.join(tempfile.gettempdir(), f"tidegate-{user}-{name}-{zlib.crc32(name.encode()):08x}")


def _has_folder() -> bool:
    return sys.platform == "linux" and hasattr(os, "geteuid") and os.path.isdir(FOLDER)


def _explain(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EFBIG):
        return f"{FOLDER} has no room for it; ask for less with ?size=, or enlarge it (docker --shm-size)"
    if error.errno == errno.ENOMEM:
        return "this process may not map as much as it can grow to; make it with a smaller ?size=, or raise ulimit -v"
    return f"{error.filename} is a symbolic link" if error.errno == errno.ELOOP else str(error)


def _read_header(descriptor: int, path: str) -> tuple[bool, int, bytes, int]:
    """Whether the table grows, and its size, seed and anchor."""
    data = os.pread(descriptor, _HEADER.size + 4, 0).ljust(_HEADER.size + 4, b"\0")
    magic, version, layout, size, anchor, seed = _HEADER.unpack_from(data)
    grows = version == _GROWING
    end = int.from_bytes(os.pread(descriptor, 8, _END_AT), sys.byteorder) if grows else size
    if magic != _MAGIC:
        problem = "is not a tidegate store"
    elif version not in (_FIXED, _GROWING):
        problem = f"has format version {version}, and this tidegate knows only versions {_FIXED} and {_GROWING}"
    elif data != _with_checksum(data[: _HEADER.size]) or not _is_plausible(end, size, anchor):
        problem = "has a damaged header"
    elif layout.rstrip(b"\0") != extension.SHM_LAYOUT:
        problem = "was made with another C library, whose locks differ"
    elif not end <= (actual := os.fstat(descriptor).st_size) <= size:
        problem = f"was truncated or extended: it has {actual:,} bytes, not {end:,}"
    else:
        return grows, size, seed, anchor
    raise StoreError(f"{path} {problem}; use another name, or call remove_store() once nothing uses it")


def _is_plausible(end: int, size: int, anchor: int) -> bool:
    return _LEAST_SIZE <= end <= size <= _MOST_SIZE and 0 <= anchor + monotonic_ns() // 1000 <= LAST_INSTANT


def _with_checksum(header: bytes) -> bytes:
    return header + zlib.crc32(header).to_bytes(4, "little")


def _create(path: str, size: int) -> None:
    with draft_of(path, _CREATION_TIMEOUT) as descriptor:
        if not os.path.lexists(path):
            grows, seed, anchor = size > _MOST_FIXED_SIZE, os.urandom(16), wall_now() - monotonic_ns() // 1000
            extension.shm_table(descriptor, grows, size, seed, anchor, True)
            header = _HEADER.pack(_MAGIC, _GROWING if grows else _FIXED, extension.SHM_LAYOUT, size, anchor, seed)
            os.pwrite(descriptor, _with_checksum(header), 0)
            publish(path)
