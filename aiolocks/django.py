"""A transaction that cannot outlive its lock, for Django."""

import functools
import inspect
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from django import db
from django.db import transaction

from . import stamps
from .arguments import Duration
from .locks import Lock

__all__ = ["CREATE_STAMPS", "Atomic", "atomic", "prune"]


CREATE_STAMPS: str = stamps.SQL["create"]
"""Makes the table of stamps in any of the databases, for `migrations.RunSQL`."""


def atomic(lock: Lock, using: str | None = None) -> Atomic:
    """Take an exclusive lock, begin, stamp the fence, run the block or the decorated function, commit and release.

    A block that returns has committed, and `LockLost` means that nothing was.
    """
    return Atomic(stamps.exclusive(lock), using)


def prune(older_than: Duration, using: str | None = None) -> int:
    """Delete the stamps of names unused for that long, and return their number."""
    with transaction.get_connection(using).cursor() as cursor:
        cursor.execute(_pyformat(stamps.SQL["prune"]), {"before": stamps.cutoff(older_than)})
        return int(cursor.rowcount)


class Atomic(threading.local):
    """Each thread has its own blocks, as it has its own connections."""

    def __init__(self, lock: Lock, using: str | None) -> None:
        self._lock, self._using = lock, using
        self._blocks: list[Any] = []

    def __enter__(self) -> None:
        (block := _block(self._lock, self._using)).__enter__()
        self._blocks.append(block)

    def __exit__(self, *details: object) -> None:
        self._blocks.pop().__exit__(*details)

    def __call__[**P, T](self, function: Callable[P, T]) -> Callable[P, T]:
        late = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if any(is_late(each) for is_late in late for each in (function, inspect.unwrap(function))):
            raise TypeError("atomic() cannot decorate an async function or a generator: it would end before the body")

        @functools.wraps(function)
        def fenced(*args: P.args, **kwargs: P.kwargs) -> T:
            with _block(self._lock, self._using):
                return function(*args, **kwargs)

        return fenced


@contextmanager
def _block(lock: Lock, using: str | None) -> Iterator[None]:
    connection = transaction.get_connection(using)
    if stamps.is_open(connection, lock.current()):  # the outer block has the stamp, and commits before it releases
        with lock, transaction.atomic(using):
            yield
        return
    # As with Django's `durable`, the blocks that a TestCase puts around a test do not count.
    outer = connection.atomic_blocks
    if not outer[-1]._from_testcase if outer else not connection.get_autocommit():
        advice = "make it the outermost, with lock_all for several names, or `non_atomic_requests` on a view"
        raise RuntimeError(f"atomic({lock!r}) inside another transaction would commit after its release; {advice}")
    with _Fenced(lock, connection, connection.vendor).block():
        yield


class _Fenced(stamps.Fenced):
    errors = db.Error
    database: Any

    def transaction(self) -> AbstractContextManager[object]:
        return transaction.atomic(self.database.alias)  # type: ignore[no-any-return]

    def execute(self, statement: str, values: dict[str, object]) -> Any:
        with self.database.cursor() as cursor:
            cursor.execute(_pyformat(statement), values or None)
            return cursor.fetchone() if cursor.description else None

    def create(self) -> None:
        if self.database.in_atomic_block and not self.database.features.can_rollback_ddl:
            raise transaction.TransactionManagementError("DDL would commit the TestCase's transaction")
        super().create()


def _pyformat(statement: str) -> str:
    return re.sub(r":(\w+)", r"%(\1)s", statement)
