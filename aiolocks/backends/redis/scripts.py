"""The Lua that the server runs."""

import hashlib
from importlib.resources import files

from .connection import pack


class Script:
    def __init__(self, source: str) -> None:
        self.source = source.encode()
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest()
        self.load = pack(("SCRIPT", "LOAD", self.source))

    @classmethod
    def of(cls, *names: str) -> Script:
        return cls("\n".join(files(__package__).joinpath(f"{name}.lua").read_text("utf-8") for name in names))


STEPS = Script.of("batch", "guards", "free", "queue", "copies", "steps", "record")
HELLO = Script.of("hello")


def marker(process: str) -> Script:
    """A restart or a promotion leaves no scripts, so without INFO this one shows a server that is not new."""
    return Script(f"return 'aiolocks has met this server before{process.encode().hex()}'")
