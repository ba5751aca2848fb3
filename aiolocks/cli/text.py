"""Other people's text, made safe for a terminal."""

import os
import sys
from collections.abc import Sequence


def plain(text: str) -> str:
    """Control characters, escapes among them, are spelled out."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def say(message: str) -> None:
    try:
        print(f"aiolocks: {plain(message)}", file=sys.stderr, flush=True)
    except OSError:  # nobody listens, and Python's last flush would replace our exit status
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, *([plain(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines)
