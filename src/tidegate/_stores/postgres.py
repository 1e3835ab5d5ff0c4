"""The PostgreSQL store: a `Connection` like any user's, its URL, and its table, which is a stored format.

It reads with no lock, and writes if nothing has changed since. After a conflict it locks first, and so cannot lose.
Every writer takes an advisory lock for each of its keys, in one order. Unlike row locks, these cover rows that do not
exist yet, and are granted in the order in which they were asked for.
"""

import hashlib
import math
import re
import struct
from collections.abc import Sequence
from typing import Any, ClassVar

try:
    import psycopg
    from psycopg import pq
    from psycopg.conninfo import conninfo_to_dict
except ImportError as error:
    raise ImportError(f'the PostgreSQL store needs psycopg 3: pip install "tidegate[postgres]" ({error})') from None

from .._core.errors import StoreError
from .._core.numbers import SECOND
from .base import Change, Connection, DurableWrite, LastingWrite, Write
from .postgres_session import Query, QueryFailed, Reply, Session
from .url import StoreUrl

_EPOCH = 946_684_800  # PostgreSQL counts microseconds from the year 2000.
_SWEEP_ROWS = 1000
_SWEEP_LOCK = int.from_bytes(b"tidesw")  # So that a fleet sweeps no harder than one process.

_COMMIT_TO_DISK = "SELECT set_config('synchronous_commit', 'on', true)", ()
_COMMIT_AS_CONFIGURED = "SELECT set_config('synchronous_commit', NULL, true)", ()

_TEXT, _BYTEA, _BIGINT, _TIMESTAMPTZ = 25, 17, 20, 1184  # The ids of types.
_NULL = struct.pack(">i", -1)
_TRUE = "\x01"
_LOCK_NOT_AVAILABLE = "55P03"

# The session puts in the name of the table. Those for one key take no arrays, which is quicker.
_READ_ONE = "SELECT clock_timestamp(), (SELECT value FROM @table WHERE key = $1)"
# After SELECT, `unnest` costs less than after FROM, where it fills a temporary table.
_READ = (
    "SELECT clock_timestamp(), (SELECT value FROM @table WHERE key = name)"
    " FROM (SELECT unnest($1::text[])) AS wanted (name)"
)
# A write to one row looks at its latest version, whatever the snapshot, and so can take the lock itself.
_LOCKED = "(SELECT pg_try_advisory_xact_lock($4))"
_INSERT_ONE = f"INSERT INTO @table SELECT $1, $2, $3 WHERE {_LOCKED} ON CONFLICT DO NOTHING"
_UPDATE_ONE = f"UPDATE @table SET value = $2, expires = $3 WHERE key = $1 AND value = $5 AND {_LOCKED}"
# An updated row stays in its page. A blob never goes idle, so one that came after a flood would keep the file long.
_MOVE_ONE = (
    f"WITH old AS (DELETE FROM @table WHERE key = $1 AND value = $5 AND {_LOCKED} RETURNING key)"
    " INSERT INTO @table SELECT key, $2, $3 FROM old"
)
_WRITE = (
    "INSERT INTO @table (key, value, expires) SELECT unnest($1::text[]), unnest($2::bytea[]), unnest($3::timestamptz[])"
    " WHERE NOT EXISTS (SELECT FROM (SELECT unnest($4::text[]), unnest($5::bytea[])) AS seen (name, old)"
    " WHERE (SELECT value FROM @table WHERE key = name) IS DISTINCT FROM old)"
    " ON CONFLICT (key) DO UPDATE SET value = excluded.value, expires = excluded.expires"
)
_LOCK = (
    "SELECT set_config('lock_timeout', $2, true), pg_advisory_xact_lock(id), set_config('lock_timeout', '0', true)"
    " FROM (SELECT unnest($1::bigint[])) AS wanted (id)"
)
_SWEEP = (
    "DELETE FROM @table WHERE ctid = ANY(ARRAY(SELECT ctid FROM @table WHERE expires < now()"
    f" AND (SELECT pg_try_advisory_xact_lock({_SWEEP_LOCK} # '@table'::regclass::oid::bigint))"
    f" ORDER BY expires LIMIT {_SWEEP_ROWS} FOR UPDATE SKIP LOCKED))"
)

_NAME = r"[a-z_][a-z0-9_]{0,54}"  # With room for its index's suffix.
_ENCODE = "percent-encode any of @ / ? % or a space in its user name and password"

_VERSION = 1
_MARK = "tidegate format "
_SET_UP_LOCK = int.from_bytes(b"tidegate")
_RIGHTS = ("SELECT", "INSERT", "UPDATE", "DELETE")
_MAY_NOT_CREATE = ("42501", "3F000")  # No right to, or no schema.
_INSPECT = (
    "SELECT quote_ident(current_user), obj_description(oid, 'pg_class'),"
    f" {' AND '.join(f'has_table_privilege(oid, {right!r})' for right in _RIGHTS)},"
    " row_security_active(oid) AND NOT EXISTS (SELECT FROM pg_policy, unnest(polroles) AS role"
    "  WHERE polrelid = found.oid AND polpermissive AND polcmd = '*' AND pg_get_expr(polqual, polrelid) = 'true'"
    "  AND CASE role WHEN 0 THEN true ELSE pg_has_role(role, 'USAGE') END)"  # A policy that allows all is harmless.
    # `to_regclass` also sees a table that was made after this statement began, whose comment the statement cannot see.
    " FROM (SELECT (SELECT oid FROM pg_class WHERE oid = to_regclass($1::text)) AS oid) AS found"
)
_ELSEWHERE = (
    "SELECT min(relnamespace::regnamespace::text || '.' || relname) FROM pg_class"
    f" WHERE relname = $1::text AND obj_description(oid, 'pg_class') LIKE '{_MARK}%'"
    " AND oid IS DISTINCT FROM to_regclass(quote_ident($1::text))"
)


class PostgresConnection(Connection):
    multi_key: ClassVar[bool] = True

    def __init__(self, url: str, timeout: float) -> None:
        parameters, table = read_url(url)
        # A wait for other writers ends with an answer, well before the server would seem to be silent.
        self._lock_timeout = b"%dms" % math.ceil(500 * timeout)
        self._session = Session(parameters, table, timeout)
        try:
            _prepare(self._session, table)
            self._session.settle_in(timeout)
        except BaseException:
            self.close()
            raise

    @classmethod
    def check_url(cls, url: str) -> None:
        read_url(url)

    def close(self) -> None:
        self._session.close()

    def update(self, keys: Sequence[str], change: Change) -> bool:
        session, names = self._session, [key.encode() for key in keys]
        read = (_READ_ONE, names) if len(names) == 1 else (_READ, [_array(_TEXT, names)])
        values, now = _values_and_time(*session.transact([read]))
        if not (writes := change(values, now)):
            return True
        if len(names) == 1:
            attempt = [_swap(writes[0], now, values[0])]
        else:
            attempt = [self._lock(names), _write(writes, now, names, values)]
        try:
            if session.transact(_durability(writes) + attempt)[-1].command_tuples:
                return True
            _, reply = session.begin([self._lock(names), read])
        except QueryFailed as failure:
            if failure.code != _LOCK_NOT_AVAILABLE:
                raise
            session.roll_back()
            return False
        values, now = _values_and_time(reply)
        writes = change(values, now)
        # With no condition, since the sweeper takes no such lock, and may remove a row that has expired.
        session.commit([*_durability(writes), _write(writes, now, [], [])] if writes else [])
        return True

    def sweep(self) -> bool:
        (reply,) = self._session.transact([(_SWEEP, ())])
        return reply.command_tuples == _SWEEP_ROWS

    def _lock(self, names: Sequence[bytes]) -> Query:
        return _LOCK, [_array(_BIGINT, sorted(map(_lock_id, names))), self._lock_timeout]


def _swap(write: Write, now: float, old: bytes | None) -> Query:
    name = write.key.encode()
    row = [name, write.value, _expiry(now, write.ttl), _lock_id(name)]
    if old is None:
        return _INSERT_ONE, row
    return _MOVE_ONE if name.startswith(b"!") else _UPDATE_ONE, [*row, old]


def _write(writes: Sequence[Write], now: float, names: Sequence[bytes], values: Sequence[bytes | None]) -> Query:
    """It writes all if each of the names has that value, and else none."""
    return _WRITE, [
        _array(_TEXT, [write.key.encode() for write in writes]),
        _array(_BYTEA, [write.value for write in writes]),
        _array(_TIMESTAMPTZ, [_expiry(now, write.ttl) for write in writes]),
        _array(_TEXT, names),
        _array(_BYTEA, values),
    ]


def _durability(writes: Sequence[Write]) -> list[Query]:
    kinds = set(map(type, writes))
    if DurableWrite in kinds:
        return [_COMMIT_TO_DISK]
    return [_COMMIT_AS_CONFIGURED] if LastingWrite in kinds else []


def _array(type_id: int, items: Sequence[bytes | None]) -> bytes:
    """In PostgreSQL's binary form: one dimension, which may hold nulls and starts at 1."""
    parts = [_NULL if item is None else len(item).to_bytes(4) + item for item in items]
    return struct.pack(">5i", 1, 1, type_id, len(items), 1) + b"".join(parts)


def _values_and_time(reply: Reply) -> tuple[list[bytes | None], float]:
    values, clock = [reply.get_value(row, 1) for row in range(reply.ntuples)], reply.get_value(0, 0)
    return values, (int.from_bytes(clock or b"", signed=True) + _EPOCH * SECOND) / SECOND


def _lock_id(name: bytes) -> bytes:
    return hashlib.sha256(name).digest()[:8]


def _expiry(now: float, ttl: float | None) -> bytes | None:
    """Rounded up by as much as an eighth, so that most updates of a busy row leave the index alone."""
    if ttl is None:
        return None
    step = 1 << max(0, int(ttl).bit_length() - 4)
    return ((math.ceil((now + ttl) / step) * step - _EPOCH) * SECOND).to_bytes(8, signed=True)


def read_url(text: str) -> tuple[dict[str, Any], str]:
    """The parameters for libpq, and the table's name for SQL. libpq's own messages would show the password."""
    rest, ours = StoreUrl.parse(text).take(table=str)
    url, table = rest.in_full(), ours.get("table", "tidegate")
    if not re.fullmatch(rf"({_NAME}\.)?{_NAME}", table):
        raise ValueError("bad store option table: write NAME or SCHEMA.NAME, each of up to 55 of a-z, 0-9 and _")
    try:
        parameters = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        raise ValueError(_fault(rest)) from None
    # With a bare "@" or "/" in it, part of the password is read as the host, the port or the database.
    after_password = re.sub(r"^\w+://([^@/]*@)?", "", url).partition("?")[0]
    is_ambiguous = re.match(r"\w+://[^@/]*\?\w+=[^@/]*@", url)  # An option with an "@", or a password with a "?".
    ports = [port for port in str(parameters.get("port", "")).split(",") if port]
    has_bad_port = not all(re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536 for port in ports)
    if is_ambiguous or has_bad_port or "@" in after_password or "\0" in url:
        raise ValueError(f"the PostgreSQL URL has a bad host or port; {_ENCODE}")
    return (parameters, ".".join(f'"{part}"' for part in table.split(".")))


def _fault(url: StoreUrl) -> str:
    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    if "ssl" in url.options:
        return "libpq has no option ssl; write sslmode, as in ?sslmode=require"
    for name in url.options:
        if url.may_show and name not in known and name.isidentifier():
            return f"the store has no option {name!r}; it takes timeout, max_connections, table and those of libpq"
    return f"the PostgreSQL URL is malformed; {_ENCODE}"


def definition(table: str) -> list[str]:
    return [
        f'CREATE TABLE {table} (key text COLLATE "C" PRIMARY KEY, value bytea NOT NULL, expires timestamptz)'
        " WITH (fillfactor = 80, vacuum_index_cleanup = on)",  # Or a few dead rows keep a swept file from shrinking.
        f"ALTER TABLE {table} ALTER value SET STORAGE EXTERNAL",  # Compressing a long log would take most of a visit.
        f"CREATE INDEX ON {table} (expires)",
        f"COMMENT ON TABLE {table} IS '{_MARK}{_VERSION}'",
    ]


def _prepare(session: Session, table: str) -> None:
    try:
        (facts,) = session.transact([(_INSPECT, [table.encode()])])
    except QueryFailed as refusal:
        if refusal.code in _MAY_NOT_CREATE:
            raise StoreError(f"{refusal}; the role needs USAGE on it") from None
        raise
    role, comment, has_rights, hides_rows = ((facts.get_value(0, column) or b"").decode() for column in range(4))
    if not has_rights:  # It is null if there is no table.
        _create(session, table, role)
        return _prepare(session, table)
    if not comment.startswith(_MARK):
        raise StoreError(f"the table {table} is not marked as tidegate's; name another with ?table=NAME")
    if comment != f"{_MARK}{_VERSION}":
        raise StoreError(f"the table {table} is in {comment}, and this tidegate knows only {_VERSION}")
    if has_rights != _TRUE:
        raise StoreError(f"the role may not use the table. Have its owner run:\n{_grant(table, role)};")
    if hides_rows == _TRUE:
        cure = f"ALTER TABLE {table} DISABLE ROW LEVEL SECURITY"
        raise StoreError(f"row-level security applies to the table. Have its owner run:\n{cure};")


def _create(session: Session, table: str, role: str) -> None:
    """Of workers that start together, one makes it while the others wait for the lock."""
    create = f"BEGIN {'; '.join(definition(table))}; EXCEPTION WHEN duplicate_table THEN NULL; END"
    try:
        lock = f"SELECT pg_advisory_xact_lock({_SET_UP_LOCK})", ()
        _, reply = session.begin([lock, (_ELSEWHERE, [table.strip('"').encode()])])
        if other := reply.get_value(0, 0):  # A name with a schema finds none.
            raise StoreError(
                f"tidegate's table {other.decode()} is not on this role's search_path, and a second would be a second"
                f" budget; share it with ?table={other.decode()}, or name this role's own with ?table=SCHEMA.NAME"
            )
        session.commit([(f"DO $${create}$$", ())])
    except QueryFailed as refusal:
        if refusal.code not in _MAY_NOT_CREATE:
            raise
        script = ";\n".join([*definition(table), _grant(table, role)])
        raise StoreError(f"its table cannot be made ({refusal}). Have an administrator run:\n{script};") from None


def _grant(table: str, role: str) -> str:
    return f"GRANT {', '.join(_RIGHTS)} ON {table} TO {role}"
