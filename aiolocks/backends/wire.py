"""A multiplexed connection whose replies come in the order of its requests."""

import asyncio
import socket
import ssl
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, cast

from ..errors import BackendError, BackendUnavailable
from .link import Connection
from .urls import Address, show
from .watchdog import Watchdog

type OnReply = Callable[[Any], None]


class Nonsense(Exception):
    """The server sent what its protocol does not allow. Any other exception in handling a reply is a bug of ours."""


# Probes each second find a host that has restarted, without a request to the server.
_KEEPALIVE = [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in [("TCP_KEEPIDLE", 1), ("TCP_KEEPINTVL", 1), ("TCP_KEEPCNT", 20)]
    if hasattr(socket, name)
]
_UNIX = getattr(socket, "AF_UNIX", None)


def misdialled(where: str, error: ssl.SSLCertVerificationError | UnicodeError) -> BackendError:
    """For the failures to connect that no second attempt would mend."""
    if isinstance(error, UnicodeError):
        return BackendError(f"{where} is not a valid host name")
    return BackendError(f"{where}: TLS {error.verify_message}")


class Wire(Connection, asyncio.Protocol):
    """Writes go out from plain calls and loop callbacks: there is no writer task to cancel."""

    watchdog: Watchdog

    def __init__(self, where: str) -> None:
        super().__init__()
        self.where = where
        self.pending: deque[OnReply] = deque()
        self.watchdog = Watchdog(lambda: self.pending, self._dark)
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport
        self._output: list[bytes] = []

    @classmethod
    async def open(cls, address: Address, tls: ssl.SSLContext | None = None) -> Self:
        wire = cls(show(address))
        try:
            await wire._loop.create_connection(lambda: wire, *address, ssl=tls)
        except (ssl.SSLCertVerificationError, UnicodeError) as error:
            raise misdialled(wire.where, error) from error
        wire.keep_alive()
        return wire

    def keep_alive(self) -> None:
        if self.error is None and (sock := self._transport.get_extra_info("socket")).family != _UNIX:
            for option in [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), *_KEEPALIVE]:
                sock.setsockopt(*option)

    def receive(self, data: bytes) -> None:
        """Parse input, and pass each reply to `answer`."""
        raise NotImplementedError

    def answer(self, reply: object) -> None:
        if not self.pending:
            raise Nonsense
        self.pending.popleft()(reply)

    def send(self, data: bytes, on_reply: OnReply, now: bool = False) -> None:
        """Send a request, `now` or with the others of this turn of the loop. If the connection ends, no reply comes."""
        if self.error is None:
            if now and not self._output and not self._transport.is_closing():
                self._transport.write(data)
            else:
                self._output.append(data)
                if now:
                    self.flush()
                elif len(self._output) == 1 and not self._loop.is_closed():
                    self._loop.call_soon(self.flush)
            if not self.pending:
                self.watchdog.start()
            self.pending.append(on_reply)

    def flush(self) -> None:
        # If it is closing, `connection_lost` is about to fail the requests.
        if self._output and not self._transport.is_closing():
            self._transport.write(b"".join(self._output))
        self._output.clear()

    async def exchange(self, data: bytes) -> Any:
        return await self.reply_to(lambda on_reply: self.send(data, on_reply))

    def shut(self) -> None:
        if self.pending and (sock := self._transport.get_extra_info("socket")):
            with suppress(OSError):  # what the kernel has yet to deliver must not arrive later
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._transport.abort()
        self._output.clear()
        self.pending.clear()

    def fileno(self) -> int:
        return int(self._transport.get_extra_info("socket").fileno())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.watchdog.quiet = 0
        self.link.listener.deliver(self._receive, data) if self.link else self._receive(data)

    def _receive(self, data: bytes) -> None:
        try:
            self.receive(data)
        except Nonsense as cause:
            self._fail(f"{self.where} sent a reply that makes no sense; is it the right kind of server?", cause)
        except Exception as bug:
            self.crash(bug)

    def connection_lost(self, cause: Exception | None) -> None:
        self._fail(f"{self.where} closed the connection{f' ({cause})' if cause else ''}", cause)

    def _dark(self) -> None:
        self.doubt(BackendUnavailable(f"no answer from {self.where}"))

    def _fail(self, message: str, cause: Exception | None = None) -> None:
        error = BackendUnavailable(message)
        error.__cause__ = cause
        self.abort(error)
