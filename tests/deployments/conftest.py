"""These tests break their servers, so each starts its own."""

import asyncio
import contextlib

import pytest
import trustme

from ..lab import sites


@pytest.fixture
def own():
    """Starts a named site, or a server, off the loop."""
    with contextlib.ExitStack() as stack:

        async def own(what, **options):
            manager = sites.running(what, **options) if isinstance(what, str) else what
            return await asyncio.to_thread(stack.enter_context, manager)

        yield own


@pytest.fixture
def certificates(tmp_path):
    """The paths of an authority's certificate, and of a key with its certificate for 127.0.0.1."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    return tmp_path / "ca.pem", tmp_path / "own.pem"
