"""Fair, cancellation-safe distributed locks for asyncio."""

from .client import Client, connect
from .errors import (
    BackendError,
    BackendUnavailable,
    ClientClosed,
    Deadlock,
    LockError,
    LockLost,
    LockTimeout,
)  # fmt: skip  # isort: skip
from .hold import Hold
from .locks import Lock, RWLock
from .tickets import Entry, Queue

__all__ = [
    "BackendError",
    "BackendUnavailable",
    "Client",
    "ClientClosed",
    "Deadlock",
    "Entry",
    "Hold",
    "Lock",
    "LockError",
    "LockLost",
    "LockTimeout",
    "Queue",
    "RWLock",
    "connect",
]
