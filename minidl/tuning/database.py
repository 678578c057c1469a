"""The tuning database: one SQLite file, shared by any number of processes, and JSON to exchange its records.

A connection lasts for one transaction, which a fork waits for, as a child must not inherit one. The journal is SQLite's
default and not a write-ahead log, which would not work on a network drive or in a read-only folder.
"""

import functools
import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePath
from urllib.parse import quote

import msgspec

from minidl.support.errors import FileError
from minidl.support.files import cache_folder, warn_once, warn_unwritable
from minidl.support.forks import undisturbed
from minidl.tuning.records import Record

VERSION = 1  # This is the version of the file, and of exported JSON.
APPLICATION_ID = 0x6D646C74
WAIT_SECONDS = 20  # A transaction waits this long for another process's.
MOST_IMPORTED_BYTES = 256 * 2**20

_KEY = "problem, hardware, libraries, precision, deterministic"


class DamagedError(FileError):
    """The file is no longer a database, so nothing is lost by starting again."""


class Database:
    """One SQLite file of records. Every failure is a FileError."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def _transaction(self, writing: bool = False) -> Iterator[sqlite3.Connection | None]:
        """Open a transaction, and yield its connection, or None if the file has no table yet."""
        try:
            if writing:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            address = f"{_uri(self.path.absolute())}?mode={'rwc' if writing else 'rw'}"  # "rw" reads a read-only file
            with (
                undisturbed(),
                closing(sqlite3.connect(address, timeout=WAIT_SECONDS, isolation_level=None, uri=True)) as connection,
            ):
                connection.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
                yield connection if self._has_table(connection, create=writing) else None
                connection.execute("COMMIT")
        except (OSError, sqlite3.Error, msgspec.DecodeError, RecursionError, UnicodeError) as error:
            damaged = getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
            message = f"the tuning database {self.path} cannot be {'written' if writing else 'read'} ({error})."
            raise (DamagedError if damaged else FileError)(message) from None

    def _has_table(self, connection: sqlite3.Connection, create: bool) -> bool:
        owner, version, changes = (
            connection.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("application_id", "user_version", "schema_version")
        )
        if changes and owner != APPLICATION_ID:
            raise FileError(f"{self.path} is another program's database, not a tuning database.")
        if changes and version != VERSION:
            raise FileError(f"{self.path} has format {version}, but this minidl reads {VERSION}. Upgrade minidl.")
        if create and not changes:
            connection.execute(f"CREATE TABLE records ({_KEY}, record BLOB NOT NULL, PRIMARY KEY ({_KEY}))")
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {VERSION}")
        return create or bool(changes)

    def find(self, like: Record) -> Record | None:
        with self._transaction() as connection:
            return _find(connection, like) if connection else None

    def records(self) -> list[Record]:
        with self._transaction() as connection:
            rows = connection.execute(f"SELECT CAST(record AS BLOB) FROM records ORDER BY {_KEY}") if connection else ()
            return [msgspec.json.decode(data, type=Record) for (data,) in rows]

    def add(self, records: Sequence[Record]) -> None:
        """Merge records in, all or none. A damaged file is set aside."""
        try:
            self._add(records)
        except DamagedError:
            with suppress(OSError):
                self.path.replace(self.path.with_suffix(".damaged"))
            self._add(records)

    def _add(self, records: Sequence[Record]) -> None:
        with self._transaction(writing=True) as connection:
            assert connection is not None
            for record in records:
                with suppress(msgspec.DecodeError):  # A row that is not a record is replaced.
                    record = (_find(connection, record) or record).merged(record)
                row = (*record.key, msgspec.json.encode(record))
                connection.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?)", row)


def _uri(path: PurePath) -> str:
    """Return an absolute path as SQLite takes it. It refuses a host's name, so a Windows share's stays in the path."""
    return f"file:{quote(os.fsencode(path), safe='')}"


def _find(connection: sqlite3.Connection, like: Record) -> Record | None:
    query = f"SELECT CAST(record AS BLOB) FROM records WHERE ({_KEY}) = (?, ?, ?, ?, ?)"
    row = connection.execute(query, like.key).fetchone()
    return msgspec.json.decode(row[0], type=Record) if row else None


def users_database() -> Database:
    return Database(_file_in(cache_folder()))


@functools.lru_cache(maxsize=1)
def _file_in(folder: Path) -> Path:
    """Return the path of a cache folder's database. Each new product asks, and making a Path is slow."""
    return folder / "tuning.sqlite"


def in_use() -> list[Database]:
    """Return the shipped databases and, if there is one, the user's."""
    databases = [Database(Path(path)) for path in os.environ.get("MINIDL_TUNING_DB", "").split(os.pathsep) if path]
    users = users_database()
    return [*databases, users] if os.path.exists(users.path) else databases


def recall(empty: Record) -> Record:
    """Return what the databases in use hold for a key. A failure is a warning and a miss."""
    record = empty
    for database in in_use():
        try:
            record = record.merged(database.find(empty) or empty)
        except FileError as error:
            warn_once(database.path, f"{error} Going on without it.")
    return record


def remember(record: Record) -> None:
    """Add a record to the user's database. A failure is a warning."""
    database = users_database()
    try:
        database.add([record])
    except FileError as error:
        if os.path.exists(database.path):
            warn_once(database.path, f"{error} What is measured now will not be kept.")
        else:
            warn_unwritable()


def to_json(records: Sequence[Record]) -> bytes:
    return msgspec.json.format(msgspec.json.encode({"minidl_tuning": VERSION, "records": records}), indent=1) + b"\n"


def from_json(path: Path) -> list[Record]:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_IMPORTED_BYTES + 1)
        if len(data) > MOST_IMPORTED_BYTES:
            raise FileError(f"{path} is over {MOST_IMPORTED_BYTES >> 20} MiB, the most that can be imported at once.")
        document = json.loads(data)
        if not isinstance(document, dict) or "minidl_tuning" not in document:
            raise ValueError("it has no field minidl_tuning")
        if (version := document["minidl_tuning"]) != VERSION:
            raise FileError(f"{path} has format {version!r:.20}, but this minidl reads {VERSION}. Upgrade minidl.")
        records = msgspec.convert(document.get("records"), list[Record])
        # The round trip shows that what is taken in can be read back.
        return msgspec.json.decode(msgspec.json.encode(records), type=list[Record])
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise FileError(f"{path} is not a file from `minidl cache export`: {error}.") from None
