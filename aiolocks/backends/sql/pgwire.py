"""Pipelined statements on a PostgreSQL connection that asyncpg has opened.

asyncpg runs one statement at a time, from a task. A withdrawal must be written at once, whatever else is
under way, since the loop may never run again. So the few messages that this takes are ours.
"""

import re
import struct
from binascii import a2b_hex
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from ..wire import Nonsense, OnReply, Wire

_HEAD, _INT, _SHORT = struct.Struct("!ci"), struct.Struct("!i"), struct.Struct("!h")
_RUN = b"D\0\0\0\6P\0E\0\0\0\x09\0\0\0\0\0S\0\0\0\4"  # Describe, Execute and Sync
_DECODERS: dict[int, Callable[[bytes], Any]] = {  # of boolean, bytea in hex, bigint and integer; the rest are text
    16: b"t".__eq__, 17: lambda data: a2b_hex(data[2:]), 20: int, 23: int,
}  # fmt: skip

type Failure = dict[str, str]
"""The fields of an error: C is its SQLSTATE, and M its message."""


def _message(kind: bytes, body: bytes) -> bytes:
    return _HEAD.pack(kind, len(body) + 4) + body


def _text(value: object) -> str:
    return rf"\x{value.hex()}" if type(value) is bytes else str(value)


@lru_cache(maxsize=64, typed=True)  # most of a step's values are those of the last
def _field(value: object) -> bytes:
    return _INT.pack(len(data := _text(value).encode())) + data


def inline(text: str, values: Sequence[object]) -> str:
    """A statement with a literal for each `$n`, quoted in the one way that no setting changes."""
    literals = [_text(value).replace("\\", "\\\\").replace("'", "''") for value in values]
    return re.sub(r"\$(\d+)", lambda found: f"E'{literals[int(found[1]) - 1]}'", text)


@lru_cache(maxsize=64)
def _columns(description: bytes) -> list[Callable[[bytes], Any]]:
    """What decodes each."""
    columns: list[Callable[[bytes], Any]] = []
    at = 2
    while at < len(description):
        at = description.index(0, at) + 19  # past its name and six numbers, of which the third is its type
        [type_id] = _INT.unpack_from(description, at - 12)
        columns.append(_DECODERS.get(type_id, bytes.decode))
    return columns


class PgWire(Wire):
    """A reply is a list of rows, or a `Failure`."""

    def __init__(self, where: str) -> None:
        super().__init__(where)
        self._input = bytearray()
        self._columns: list[Callable[[bytes], Any]] = []
        self._rows: list[list[Any]] = []
        self._failure: Failure | None = None
        self._prepared: set[bytes] = set()

    def notified(self, payload: str) -> None:
        raise NotImplementedError

    def script(self, text: str, on_reply: OnReply) -> None:
        """Run statements in one transaction, and from one message."""
        self.send(_message(b"Q", text.encode() + b"\0"), on_reply, now=True)

    def run(self, name: bytes, text: str, values: Sequence[object], on_reply: OnReply) -> None:
        """Run a statement, and keep its plan under the `name`."""
        first, fields = b"", b"".join(map(_field, values))
        if name not in self._prepared:
            first = _message(b"C", b"S%b\0" % name) + _message(b"P", b"%b\0%b\0\0\0" % (name, text.encode()))
            on_reply = partial(self._parsed, name, on_reply)
        bind = _message(b"B", b"\0%b\0\0\0%b%b\0\0" % (name, _SHORT.pack(len(values)), fields))
        self.send(first + bind + _RUN, on_reply, now=True)

    def _parsed(self, name: bytes, on_reply: OnReply, reply: object) -> None:
        if isinstance(reply, list):
            self._prepared.add(name)
        on_reply(reply)

    def receive(self, data: bytes) -> None:
        self._input += data
        data, start = bytes(self._input), 0
        while self.error is None and len(data) - start >= 5:
            kind, length = _HEAD.unpack_from(data, start)
            if length < 4:
                raise Nonsense
            if (end := start + 1 + length) > len(data):
                break
            if kind == b"D":
                self._rows.append(self._row(data, start + 7))
            elif kind in b"ZTEA":
                self._dispatch(kind, data[start + 5 : end])
            start = end
        del self._input[:start]

    def _row(self, data: bytes, at: int) -> list[Any]:
        row = []
        for decode in self._columns:
            [size], at = _INT.unpack_from(data, at), at + 4
            row.append(None if size < 0 else decode(data[at : (at := at + size)]))
        return row

    def _dispatch(self, kind: bytes, body: bytes) -> None:
        if kind == b"Z":
            reply, self._rows, self._failure = self._failure or self._rows, [], None
            self.answer(reply)
        elif kind == b"T":
            self._columns = _columns(body)
        elif kind == b"E":
            self._failure = {field[:1]: field[1:] for field in body.decode(errors="replace").split("\0")}
        else:
            self.notified(body[4:].split(b"\0")[1].decode(errors="replace"))
