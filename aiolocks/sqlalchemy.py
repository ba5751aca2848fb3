"""A transaction that cannot outlive its lock, for SQLAlchemy."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, suppress
from math import inf
from typing import Any, overload

import anyio
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker
from sqlalchemy.orm import Session, sessionmaker

from . import clock, stamps, timing
from .arguments import Duration
from .errors import Unsupported
from .hold import Hold
from .locks import Lock

__all__ = ["Transaction", "metadata", "prune", "transaction"]


metadata = sa.MetaData()
"""The table of stamps, for Alembic's `target_metadata`."""

sa.Table(
    "aiolocks_stamps",
    metadata,
    sa.Column("id", sa.String(64), primary_key=True),
    sa.Column("fence", sa.BigInteger, nullable=False),
    sa.Column("stamped", sa.BigInteger, nullable=False),
    mysql_engine="InnoDB",
    mariadb_engine="InnoDB",
)


@overload
def transaction[Async: AsyncSession](lock: Lock, sessions: async_sessionmaker[Async]) -> Transaction[Async]: ...
@overload
def transaction[Plain: Session](lock: Lock, sessions: sessionmaker[Plain]) -> Transaction[Plain]: ...
def transaction(lock: Lock, sessions: Any) -> Transaction[Any]:
    """Take an exclusive lock, begin, stamp the fence, yield the session, commit and release.

    A block that returns has committed, and `LockLost` means that nothing was.
    """
    if not isinstance(sessions, sessionmaker | async_sessionmaker):
        raise TypeError(f"sessions must be a sessionmaker or an async_sessionmaker, not {type(sessions).__name__}")
    return Transaction(stamps.exclusive(lock), sessions)


def prune(older_than: Duration) -> sa.TextClause:
    """The statement that deletes the stamps of names unused for that long."""
    return sa.text(stamps.SQL["prune"]).bindparams(before=stamps.cutoff(older_than))


class Transaction[S]:
    """For `async with` on asynchronous sessions, and `with` on plain ones; one block at a time."""

    def __init__(self, lock: Lock, sessions: Any) -> None:
        self._lock, self._sessions = lock, sessions
        self._block: dict[str, Any] = {}

    def __enter__(self) -> S:
        with self._entering(_plain_block(self._lock, self._sessions), awaited=False) as block:
            return block.__enter__()  # type: ignore[no-any-return]

    def __exit__(self, *details: object) -> None:
        self._block.pop("open").__exit__(*details)

    async def __aenter__(self) -> S:
        with self._entering(_async_block(self._lock, self._sessions), awaited=True) as block:
            return await block.__aenter__()  # type: ignore[no-any-return]

    async def __aexit__(self, *details: object) -> None:
        await self._block.pop("open").__aexit__(*details)

    @contextmanager
    def _entering(self, block: Any, awaited: bool) -> Iterator[Any]:
        if issubclass(self._sessions.class_, AsyncSession) != awaited:
            kind, instead = ("plain", "with") if awaited else ("asynchronous", "async with")
            raise TypeError(f"these sessions are {kind}; use `{instead} transaction(...)`")
        if self._block.setdefault("open", block) is not block:  # in one step, since threads may race
            raise RuntimeError("this transaction is in use; call transaction() for each block")
        try:
            yield block
        except BaseException:
            self._block.clear()
            raise


@contextmanager
def _plain_block(lock: Lock, sessions: sessionmaker[Session]) -> Iterator[Session]:
    with _Fenced(lock, session := sessions(), sessions.kw).block():
        yield session


@asynccontextmanager
async def _async_block(lock: Lock, sessions: async_sessionmaker[AsyncSession]) -> AsyncIterator[AsyncSession]:
    session = sessions()
    fenced = _Fenced(lock, session.sync_session, sessions.kw)

    async def end(error: BaseException | None) -> None:
        with hold._uninterrupted():
            ending = asyncio.create_task(session.run_sync(lambda _: fenced.end(error)))
            await _see_through(ending, cancelled=isinstance(error, asyncio.CancelledError))

    with fenced.verdict():
        async with lock as hold:
            try:
                await session.run_sync(lambda _: fenced.begin(hold))
                yield session
                await session.run_sync(lambda _: fenced.prepare(hold))
            except BaseException as error:
                await end(error)
                raise
            await end(None)


async def _see_through(ending: asyncio.Task[None], cancelled: bool) -> None:
    """A cancellation waits for the commit or the rollback, unless the database is silent."""
    cancellation, give_up_at = None, clock.now() + timing.LAST_STATEMENT if cancelled else inf
    with anyio.CancelScope(shield=True):  # or a cancelled scope would make this spin
        while not ending.done() and (left := give_up_at - clock.now()) > 0:
            try:
                await asyncio.wait([ending], timeout=left if left < inf else None)
            except asyncio.CancelledError as error:
                cancellation, give_up_at = error, min(give_up_at, clock.now() + timing.LAST_STATEMENT)
    try:
        ending.result() if ending.done() else ending.cancel()  # which makes SQLAlchemy drop the connection
    finally:
        if cancellation is not None:
            raise cancellation


class _Fenced(stamps.Fenced):
    errors = sa.exc.SQLAlchemyError

    def __init__(self, lock: Lock, session: Session, options: dict[str, Any]) -> None:
        self._session, self._engine = session, _engine(session, options)
        self._strayed = False
        super().__init__(lock, self._engine.pool, self._engine.dialect.name.replace("mariadb", "mysql"))

    def transaction(self) -> AbstractContextManager[object]:
        return self._session.begin()  # whose block refuses every statement after a rollback

    def execute(self, statement: str, values: dict[str, object]) -> Any:
        result = self._connection().execute(sa.text(statement), values)
        return result.first() if result.returns_rows else None

    def check_settings(self) -> None:
        driver: Any = self._connection().connection.driver_connection
        if self.dialect == "sqlite" and not driver.in_transaction:
            raise Unsupported(stamps.AUTOCOMMIT, name=self.lock.name)
        super().check_settings()

    def begin(self, hold: Hold) -> None:
        super().begin(hold)
        sa.event.listen(self._connection(), "commit", self._refuse_early_commit)
        sa.event.listen(self._session, "after_begin", self._refuse_another_engine)

    def prepare(self, hold: Hold) -> None:
        if self._strayed:
            raise RuntimeError(f"the transaction on {self.lock.name!r} went on after it was refused something")
        while savepoint := self._session.get_nested_transaction():
            savepoint.commit()
        self._session.flush()
        super().prepare(hold)

    def end(self, error: BaseException | None) -> None:
        try:
            super().end(error)
        finally:
            with suppress(self.errors):
                self._session.close()

    def _connection(self) -> sa.Connection:
        return self._session.connection({"bind": self._engine})

    def _refuse_early_commit(self, connection: sa.Connection) -> None:
        if not self.committing:
            connection.connection.rollback()  # after a failed commit, SQLAlchemy may pool the connection as it is
            self._refuse("commits at the end of its block, and no sooner; use flush(), or two blocks")

    def _refuse_another_engine(self, session: Session, transaction: object, connection: sa.Connection) -> None:
        if connection.engine is not self._engine:
            self._refuse("is fenced on one engine, and cannot use another; give that a session of its own")

    def _refuse(self, why: str) -> None:
        self._strayed = True
        raise RuntimeError(f"the transaction on {self.lock.name!r} {why}")


def _engine(session: Session, options: dict[str, Any]) -> sa.Engine:
    """The session's default, or else the only one among its `binds`."""
    try:
        binds = {session.get_bind()}
    except sa.exc.UnboundExecutionError:
        binds = {getattr(bind, "sync_engine", bind) for bind in (options.get("binds") or {}).values()}
    if len(binds) != 1:
        raise ValueError("a fenced transaction is in one database; give the sessionmaker its engine as `bind`")
    if not isinstance(engine := binds.pop(), sa.Engine):
        raise ValueError("the sessionmaker must be bound to an engine: a connection may commit after the release")
    return engine
