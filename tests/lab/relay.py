"""A TCP relay in front of a site's ports. It has a thread of its own, so a blocked loop does not stop it."""

import asyncio
import re
import socket
import struct
import threading
from collections import Counter
from functools import partial

from .servers import HOST, free_port

# An address in a URL, or as Redis Cluster and Sentinel announce one.
_ADDRESS = re.compile(rb"(127\.0\.0\.1(?::|\r\n:|\r\n\$4\r\nport\r\n\$5\r\n))(\d{2,5})")


class Relay:
    def __init__(self, site):
        self.lag = 0  # seconds, each way
        self.straggle = 0  # seconds by which the last bytes of each request trail the rest
        self.requests = 0  # chunks from clients
        self.replies = 0
        self.peak = Counter()  # connections at once, by port
        self._ports = {port: free_port() for port in site.ports}
        self.detours = {}
        self._rewrites = site.name in ("sentinel", "cluster")
        self._pipes = set()
        self._dark = False
        self._trap = None
        self._stranded = []
        self.url = self._readdress(site.url.encode()).decode()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        starting = [
            self._loop.create_server(partial(_Near, self, port), HOST, ours) for port, ours in self._ports.items()
        ]
        self._listeners = [asyncio.run_coroutine_threadsafe(each, self._loop).result() for each in starting]

    def go_dark(self):
        """Nothing passes either way, and nobody is told."""
        self._do(setattr, self, "_dark", True)

    def restore(self, *, deliver=True):
        """End the dark. Unless `deliver`, the connections that it touched stay silent for ever."""

        def restore():
            self._dark = False
            for pipe in list(self._pipes):
                pipe.dead |= not deliver
                pipe.drain()
                pipe.far.drain()

        self._do(restore)

    def lead_to(self, port, other):
        """New connections for one port reach another, as after a change of DNS."""
        self.detours[port] = other

    def reset(self):
        self._do(lambda: [pipe.cut() for pipe in list(self._pipes)])

    def lose_next_reply(self):
        """The next request takes effect, and its connection is reset in place of the reply."""
        self._do(setattr, self, "_trap", "reply")

    def strand_next_request(self):
        """The next request is held back and its sender reset. It arrives at `deliver_stranded`."""
        self._do(setattr, self, "_trap", "request")

    def deliver_stranded(self):
        assert self._stranded, "no request was stranded"
        self._do(lambda: [far.transport.write(data) for far, data in self._stranded if not far.transport.is_closing()])

    @property
    def armed(self):
        return self._trap is not None

    def close(self):
        self.reset()
        self._do(lambda: [far.cut() for far, _ in self._stranded])
        self._do(lambda: [each.close() for each in self._listeners])
        self._do(lambda: [task.cancel() for task in asyncio.all_tasks() if task is not asyncio.current_task()])
        self._do(lambda: None)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.close()

    def _do(self, action, *arguments):
        async def act():
            action(*arguments)

        asyncio.run_coroutine_threadsafe(act(), self._loop).result()

    def _readdress(self, data):
        return _ADDRESS.sub(lambda found: b"%b%d" % (found[1], self._ports.get(int(found[2]), int(found[2]))), data)


class _End(asyncio.Protocol):
    """One side of a relayed connection. `backlog` is what it has read and not passed on; None is its end."""

    transport = other = None

    def __init__(self, relay, near):
        self.relay, self.near = relay, near
        self.backlog = []

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.backlog.append((self.relay._loop.time() + self.relay.lag, data))
        self.drain()

    def connection_lost(self, error):
        self.data_received(None)

    def drain(self):
        relay, target = self.relay, self.other.transport
        while self.backlog and target is not None and not relay._dark and not self.near.dead:
            due, data = self.backlog[0]
            if due > relay._loop.time():
                relay._loop.call_at(due, self.drain)
                return
            del self.backlog[0]
            if data is None:
                target.close()
                relay._pipes.discard(self.near)
            elif not target.is_closing():
                self.forward(data, target)

    def cut(self):
        if self.transport is not None and not self.transport.is_closing():
            self.transport.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
            self.transport.abort()


class _Near(_End):
    def __init__(self, relay, port):
        super().__init__(relay, self)
        self.port = port
        self.dead = self.doomed = False
        self.other = self.far = _Far(relay, self)
        self.far.other = self

    def connection_made(self, transport):
        super().connection_made(transport)
        relay = self.relay
        relay._pipes.add(self)
        at_once = sum(pipe.port == self.port and not pipe.transport.is_closing() for pipe in relay._pipes)
        relay.peak[self.port] = max(relay.peak[self.port], at_once)
        self.dialling = relay._loop.create_task(self.dial())

    def data_received(self, data):
        if not (data and self.relay.straggle):
            return super().data_received(data)
        due = self.backlog[-1][0] if self.backlog else self.relay._loop.time()
        self.backlog += [(due, data[:-5]), (due + self.relay.straggle, data[-5:])]
        self.drain()

    async def dial(self):
        try:
            await self.relay._loop.create_connection(
                lambda: self.far, HOST, self.relay.detours.get(self.port, self.port)
            )
        except OSError:
            self.cut()
        if self not in self.relay._pipes:
            self.far.cut()
        self.drain()

    def forward(self, data, target):
        relay = self.relay
        relay.requests += 1
        trap, relay._trap = relay._trap, None
        if trap == "request":
            relay._stranded.append((self.far, data))
            relay._pipes.discard(self)
            self.dead = True
            return super().cut()
        self.doomed |= trap == "reply"
        target.write(data)

    def cut(self):
        self.relay._pipes.discard(self)
        super().cut()
        self.far.cut()


class _Far(_End):
    def forward(self, data, target):
        self.relay.replies += 1
        if self.near.doomed:
            return self.near.cut()
        target.write(self.relay._readdress(data) if self.relay._rewrites else data)
