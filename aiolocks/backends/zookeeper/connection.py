"""One connection to a ZooKeeper server, on aiozk's codec."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from aiozk import exc, protocol

from ...errors import BackendError, BackendUnavailable
from ..wire import Nonsense, OnReply, Wire

MAX_FRAME = 256 * 2**20  # room for the list of 100,000 long names

NO_NODE: int = exc.NoNode.error_code
NO_AUTH: int = exc.NoAuth.error_code
NODE_EXISTS: int = exc.NodeExists.error_code
BAD_VERSION: int = exc.BadVersion.error_code
UNIMPLEMENTED: int = exc.Unimplemented.error_code

_LENGTH = struct.Struct("!i")
_PREFIX = struct.Struct("!iii")  # length, xid, opcode
_STEP = struct.Struct("!i?i")  # in a transaction: opcode, whether it is the end, error
_HEADER = struct.Struct("!iqi")  # xid, zxid, error
_STAT = struct.Struct("!qqqqi20xi8x")
_NOT_AUTHENTICATED = -124  # in the way that the server enforces, whichever that is; it hangs up next
_NO_SASL = "aiolocks can authenticate by digest or by a TLS certificate, but not by SASL"
_THROTTLED = -127
_ENDS_CONNECTION = {
    _THROTTLED,
    *(each.error_code for each in (exc.ConnectionLoss, exc.OperationTimeout, exc.SessionExpired, exc.SessionMoved)),
}

Answer = bytes | int
"""A reply's body, still encoded, or its error code."""


class Stat(NamedTuple):
    czxid: int
    mzxid: int
    ctime: int  # in ms
    mtime: int
    version: int
    children: int


def stat_of(body: bytes) -> Stat:
    """A reply that has one ends with it."""
    if len(body) < _STAT.size:
        raise Nonsense
    return Stat._make(_STAT.unpack_from(body, -_STAT.size))


def data_of(body: bytes) -> bytes:
    """What comes before the stat: a node's data, or the path that a create has made."""
    return body[_LENGTH.size : -_STAT.size]


def children_of(answer: Answer) -> list[str]:
    """A list of names, or none for an error. It may be long, and aiozk's decoder is slow."""
    if isinstance(answer, int):
        return []
    names, end = [], _LENGTH.size
    try:
        [count], body = _LENGTH.unpack_from(answer), answer[end:]
        if body and body.isascii():  # the tickets of one name are mostly of one length, which then divides them
            first, *alike = body.decode().split(body[:end].decode())
            if not first and len(alike) == count and set(map(len, alike)) == set(_LENGTH.unpack_from(body)):
                return alike
        for _ in range(count):
            start = end + 4
            end = start + _LENGTH.unpack_from(answer, end)[0]
            if not start <= end <= len(answer):
                raise Nonsense
            names.append(answer[start:end].decode())
    except (struct.error, UnicodeError) as cause:
        raise Nonsense from cause
    return names


class Request:
    """A kind of request, with every field but its path. aiozk encodes those once, and not for each path."""

    head = b""  # before the path

    def __init__(self, kind: Any, opcode: int | None = None, **fields: object) -> None:
        self.opcode: int = opcode or kind.opcode
        self.tail: bytes = kind(path="", **fields).serialize(0)[_PREFIX.size :]


class Guarded(Request):
    """A write to a `path` of its own, made only if the node that it is sent to exists and has never been changed."""

    def __init__(self, write: Request, path: str) -> None:
        raw, self.opcode = path.encode(), protocol.TransactionRequest.opcode
        self.head = _STEP.pack(protocol.CheckVersionRequest.opcode, False, -1)
        self.tail = _LENGTH.pack(0) + _STEP.pack(write.opcode, False, -1) + _framed(raw) + write.tail
        self.tail += _STEP.pack(-1, True, -1)

    @staticmethod
    def error(answer: Answer) -> int:
        """The code of the check or of the write, whichever failed, or 0."""
        if isinstance(answer, int):
            return answer
        if len(answer) < 2 * _STEP.size:
            raise Nonsense
        kind, _, code = _STEP.unpack_from(answer)
        return 0 if kind != -1 else int(code or _STEP.unpack_from(answer, _STEP.size + _LENGTH.size)[2])


def decode(kind: Any, body: bytes) -> Any:
    try:
        return kind.deserialize(body)
    except Exception as cause:  # aiozk checks nothing
        raise Nonsense from cause


CHILDREN = Request(protocol.GetChildrenRequest, watch=False)
DATA = Request(protocol.GetDataRequest, watch=False)
DELETE = Request(protocol.DeleteRequest, version=-1)
DELETE_UNTOUCHED = Request(protocol.DeleteRequest, version=0)
EPHEMERALS = Request(protocol.SyncRequest, 103)  # aiozk lacks it; its reply is like that to CHILDREN
TOUCH = Request(protocol.SetDataRequest, data=b"", version=-1)
STAT = Request(protocol.ExistsRequest, watch=False)
SYNC = Request(protocol.SyncRequest)  # it brings a follower up to date, but a deposed leader answers it too
WATCH = Request(protocol.GetDataRequest, watch=True)  # unlike `exists`, it leaves no watch on a missing node


def write(data: bytes, version: int = -1) -> Request:
    return Request(protocol.SetDataRequest, data=data, version=version)


def refusal(where: str, code: int, path: str) -> BackendError:
    if code == NO_AUTH:
        return BackendError(
            f"{where} denies permission on {path} (NoAuth); check the user and password, and the ACL: {_NO_SASL}"
        )
    kind = exc.response_error_xref.get(code)
    return BackendError(f"{where} refuses {path}: {kind.__name__ if kind else f'error {code}'}")


def _framed(body: bytes) -> bytes:
    return _LENGTH.pack(len(body)) + body


class Channel(Wire):
    def __init__(self, where: str) -> None:
        super().__init__(where)
        self.early: list[tuple[str, bool]] = []  # the events of the handshake
        self.on_event: Callable[[str, bool], None] = lambda path, deleted: self.early.append((path, deleted))
        self.zxid = 0
        self.xid = 0  # of the last request
        self.greeting: Any = None
        self.arrival: Any = None
        self._after: dict[int, list[Callable[[], None]]] = {}  # by xid
        self._chores: dict[Callable[[Channel], None], None] = {}
        self._input = bytearray()
        self._greeted = False

    async def greet(self, session: int, password: bytes, timeout: float) -> Any:
        # No zxid is claimed, so that a server restarted empty says "expired" and does not just hang
        # up. The sync that follows every handshake is what brings this server up to date.
        request = protocol.ConnectRequest(
            protocol_version=0,
            last_seen_zxid=0,
            timeout=round(timeout * 1000),
            session_id=session,
            password=password,
            read_only=False,
        )
        return await self.exchange(_framed(request.serialize()))

    async def authenticate(self, digest: str) -> None:
        request = protocol.AuthRequest(type=0, scheme="digest", auth=digest)
        _, answer = await self.exchange(_framed(request.serialize(protocol.AUTH_XID)))
        if isinstance(answer, int):
            raise refusal(self.where, answer, "the user and password")

    def end_session(self, on_reply: OnReply) -> None:
        self.send(_framed(protocol.CloseRequest().serialize(self.xid + 1)), on_reply, now=True)

    def request(self, request: Request, path: str, on_answer: Callable[[Answer], None] | None = None) -> None:
        """If the connection drops first, there is no answer."""
        xid = self.xid = self.xid % 2**30 + 1
        raw = path.encode()
        body = request.head + _LENGTH.pack(len(raw)) + raw + request.tail
        data = _PREFIX.pack(_PREFIX.size - _LENGTH.size + len(body), xid, request.opcode) + body
        self.send(data, partial(self._answered, xid, on_answer))

    def gather(self, requests: list[tuple[Request, str]], then: Callable[..., None]) -> None:
        """Call `then` with all the answers, as the last is read."""
        answers: list[Answer] = []
        for request, path in requests[:-1]:
            self.request(request, path, answers.append)
        self.request(*requests[-1], lambda last: then(*answers, last))

    def once(self, work: Callable[[Channel], None]) -> None:
        """Do this before the next write, however often it is asked for until then."""
        if not self._chores:
            self._loop.call_soon(self.flush)
        self._chores[work] = None

    def do_chores(self) -> None:
        chores, self._chores = self._chores, {}
        for work in chores:
            work(self)

    def flush(self) -> None:
        self.do_chores()
        super().flush()

    def after(self, callback: Callable[[], None], xid: int = 0) -> None:
        """Call back once every request so far has been answered, or every one up to the unanswered `xid`."""
        self.do_chores()
        if self.pending:
            self._after.setdefault(xid or self.xid, []).append(callback)
        else:
            callback()

    async def ask(self, *requests: tuple[Request, str]) -> list[Answer]:
        answers: list[Answer] = []
        for request, path in requests:
            self.request(request, path, answers.append)
        await self.reply_to(lambda done: self.after(partial(done, None)))
        return answers

    def _answered(self, xid: int, on_answer: OnReply | None, reply: tuple[int, Answer]) -> None:
        if reply[1] == _NOT_AUTHENTICATED:
            settings = "sessionRequireClientSASLAuth or enforce.auth.schemes"
            self.abort(BackendError(f"{self.where} requires authentication ({settings}); {_NO_SASL}"))
        elif reply[0] != xid or (type(reply[1]) is int and reply[1] in _ENDS_CONNECTION):
            self.abort(BackendUnavailable(f"{self.where} broke off the session's connection"))
        elif on_answer is not None:
            on_answer(reply[1])
        for callback in self._after.pop(xid, ()):
            if self.error is None:
                callback()

    def receive(self, data: bytes) -> None:
        buffer = self._input
        buffer += data
        start = 0
        while self.error is None and len(buffer) - start >= 4:
            length = _LENGTH.unpack_from(buffer, start)[0]
            if not _HEADER.size <= length <= (MAX_FRAME if self._greeted else 1024):
                raise Nonsense
            if len(buffer) - start - 4 < length:
                break
            self._dispatch(bytes(buffer[start + 4 : start + 4 + length]))
            start += 4 + length
        del buffer[:start]

    def _dispatch(self, frame: bytes) -> None:
        if not self._greeted:
            self._greeted = True
            return self.answer(decode(protocol.ConnectResponse, frame))
        xid, zxid, code = _HEADER.unpack_from(frame)
        if xid == protocol.WATCH_XID:
            event = decode(protocol.WatchEvent, frame[_HEADER.size :])
            self.on_event(event.path or "", event.type == event.DELETED)
        else:
            self.zxid = max(zxid, self.zxid)
            self.answer((xid, code or frame[_HEADER.size :]))
