"""A primary that Sentinel names, and may replace."""

import asyncio
import copy
import inspect
from types import SimpleNamespace
from typing import Any

from redis.sentinel import MasterNotFoundError

from ... import clock, timing
from ...background import spawn
from ...errors import BackendError, BackendUnavailable
from ..urls import Address, show
from .connection import Resp
from .endpoint import Endpoint
from .node import Needs, Node

type View = dict[bytes, bytes]


class SentinelNode(Node):
    must_wait = True  # nothing else shows that a primary which still takes writes has been replaced

    def __init__(self, needs: Needs, settings: Endpoint, sentinels: list[Endpoint], service: str, finder: Any) -> None:
        """`finder` is a `Sentinel` of redis-py's, blocking or not."""
        super().__init__(needs, settings, f"service {service!r} of the sentinels {','.join(map(str, sentinels))}")
        self._sentinels = sentinels
        self._service = service
        self._finder = finder
        self._newest: View = {}
        self._doubt: tuple[object, float] = (None, 0.0)

    async def locate(self) -> Endpoint:
        self._newest = (await self._survey(timing.STRAGGLE))[0]
        self.endpoint = self.endpoint.at(await self._find(self._newest))
        return self.endpoint

    async def vouch(self, wire: Resp) -> None:
        """A replica that is missing may have been promoted, while this primary still takes writes.

        So going on without one takes the word of every sentinel, given after the replicas were
        counted; or, if some are silent, that of the rest for long enough to have heard.
        """
        if wire.facts.replicas >= int(self._newest[b"num-slaves"]):
            return
        views = await self._survey(min(timing.NODE_WAIT, timing.REDIAL * self.lease))
        state = wire.where, wire.facts.digest, wire.facts.replicas
        address = await self._find(views[0])
        # An address that the application forces may still lead to the former primary.
        former = address != _address(views[0]) and wire.facts.run.id not in ("", views[0][b"runid"].decode())
        if show(address) != wire.where or former or any(b"failover" in view[b"flags"] for view in views):
            self._doubt = None, 0.0
            raise BackendUnavailable(f"{self.link.where} is failing over")
        if self._doubt[0] != state:
            self._doubt = state, clock.now()
        if len(views) <= int(views[0][b"num-other-sentinels"]) and clock.now() - self._doubt[1] < timing.RUMOUR:
            raise BackendUnavailable(f"{self.link.where} lacks a replica, and not every sentinel has answered")

    async def _find(self, view: View) -> Address:
        """redis-py's choice of address, given this view. Left to ask, it would use the application's
        connections, wait for a silent sentinel, and believe the first to answer, however outdated."""
        host, port = _address(view)
        # A primary that has come back is called down for a while, in which its holders must reach it.
        state = {"ip": host, "port": port, "is_master": True, "is_sdown": False, "is_odown": False}
        masters = {self._service: state | {"num-other-sentinels": int(view[b"num-other-sentinels"])}}
        finder = copy.copy(self._finder)
        awaits = inspect.iscoroutinefunction(finder.discover_master)
        finder.sentinels = [SimpleNamespace(sentinel_masters=lambda: asyncio.sleep(0, masters) if awaits else masters)]
        try:
            found = finder.discover_master(self._service)
            host, port = await found if awaits else found
        except MasterNotFoundError:
            raise BackendUnavailable(f"{self.link.where} has fewer sentinels than min_other_sentinels asks") from None
        except Exception as cause:
            raise BackendError(f"discover_master raised {type(cause).__name__} for {self.link.where}") from cause
        return str(host), int(port)

    async def _survey(self, linger: float) -> list[View]:
        """The sentinels' views, newest first. After the first, the others have `linger` seconds."""
        asking = [spawn(self._ask(sentinel), "dial") for sentinel in self._sentinels]
        pending = set(asking)
        try:
            while pending and all(isinstance(each.result(), Exception) for each in asking if each.done()):
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            if pending:
                await asyncio.wait(pending, timeout=linger)
            answers = [each.result() for each in asking if each.done()]
        finally:
            for each in asking:
                each.cancel()
        if views := [answer for answer in answers if not isinstance(answer, Exception)]:
            return sorted(views, key=lambda view: -int(view[b"config-epoch"]))
        errors = [answer for answer in answers if isinstance(answer, Exception)]
        raise next((error for error in errors if type(error) is BackendError), errors[0])

    async def _ask(self, sentinel: Endpoint) -> View | Exception:
        try:
            wire = await sentinel.open()
            try:
                if wire.hello[b"mode"] != b"sentinel":
                    raise BackendError(f"{sentinel} is not a sentinel; connect with redis://")
                view: View = await wire.command("SENTINEL", "MASTER", self._service)
                return view
            finally:
                wire.abort()
        except BackendError as error:
            return type(error)(f"{error} (asked for service {self._service!r})")
        except OSError as error:
            return error


def _address(view: View) -> Address:
    return view[b"ip"].decode(), int(view[b"port"])
