"""A bug of ours stops everyone safely, says what it is, and is never taken for a fault of the network."""

import logging

import pytest

import aiolocks
from aiolocks.backends.wire import Wire
from aiolocks.core.machine import Machine

from .helpers import Holder, enqueue, is_free, soon


def planted(*details):
    raise KeyError("planted")


@pytest.fixture
def logged(monkeypatch):
    monkeypatch.setattr(logging.getLogger("aiolocks"), "handle", (records := []).append)
    return records


@pytest.mark.parametrize("method", ["answered", "batches"])
async def test_a_bug_in_the_core(connect, monkeypatch, logged, method):
    client = await connect(lease=2)
    holder = await Holder.of(client.lock("x"))
    waiter = await enqueue(client, client.lock("x"))
    with monkeypatch.context() as patch:
        patch.setattr(Machine, method, planted)
        for wait in (client.lock("y").acquire(), waiter):
            with pytest.raises(aiolocks.LockError, match="bug.*planted") as caught:
                await soon(wait)
            assert type(caught.value) is aiolocks.LockError and isinstance(caught.value.__cause__, KeyError)
    assert "bug" in (await soon(holder.task)).reason
    assert isinstance(logged[0].exc_info[1], KeyError)
    assert await is_free(client, "z")


@pytest.mark.on("redis", "zookeeper", "postgres")
@pytest.mark.parametrize("connected", [True, False])
async def test_a_bug_in_a_back_end(site, open_client, monkeypatch, logged, connected):
    client = open_client(site.url)
    if connected:
        await client.__aenter__()
    monkeypatch.setattr(Wire, "answer", planted)
    with pytest.raises(aiolocks.LockError, match="bug.*planted"):
        await soon(client.lock("x").acquire())
