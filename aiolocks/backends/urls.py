"""URLs with several hosts. No error quotes a URL: any part of a mistyped one may be a password."""

import re
from dataclasses import dataclass, field
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

type Address = tuple[str, int]

_HINT = "percent-encode any of / ? # [ ] in a password"


@dataclass(frozen=True, slots=True)
class Url:
    scheme: str
    hosts: list[Address]
    path: str
    username: str | None
    password: str | None = field(repr=False)
    query: dict[str, str] = field(repr=False)
    written: SplitResult = field(repr=False)

    @property
    def where(self) -> str:
        return f"{self.scheme}://{','.join(map(show, self.hosts))}{self.path}"


def show(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _split(url: str) -> SplitResult:
    """As `urlsplit`, which refuses an IPv6 address in a list of hosts."""
    if not (more := re.match(r"[^/?#]*//(?:[^/?#]*@)?+[^/?#,]*(,[^/?#]*)", url)):
        return urlsplit(url)
    parts = urlsplit(url[: more.start(1)] + url[more.end(1) :])
    return parts._replace(netloc=parts.netloc + more[1])


def parse(url: str, default_port: int) -> Url:
    try:
        parts = _split(url)
        hosts = [_address(host, default_port) for host in parts.netloc.rpartition("@")[2].split(",")]
    except ValueError:
        hosts = []
    if not hosts:  # raised out here, so that the parser's own message is not even its context
        raise ValueError(f"the URL has an invalid host or port ({_HINT})")
    query = dict(parse_qsl(parts.query, keep_blank_values=True))
    if _cut_short(parts, query):
        raise ValueError(f"the URL has an @ or a # after its host ({_HINT})")
    if _misplaced_option(parts, query):
        raise ValueError("the URL has an option in the wrong place; put ? before the first, and & before each other")
    username, password = (unquote(part) if part else None for part in (parts.username, parts.password))
    return Url(parts.scheme, hosts, unquote(parts.path).rstrip("/"), username, password, query, parts)


def flag(query: dict[str, str], name: str, default: bool = False) -> bool:
    """Take a yes-or-no option out of a query."""
    value = query.pop(name, str(default)).lower()
    if value not in ("true", "yes", "1", "false", "no", "0"):
        raise ValueError(f"the URL's option {name} must be true or false")
    return value in ("true", "yes", "1")


def _address(text: str, default_port: int) -> Address:
    parts = urlsplit(f"//{text.strip()}")
    return unquote(parts.hostname or "localhost"), default_port if parts.port is None else parts.port


def _cut_short(parts: SplitResult, query: dict[str, str]) -> bool:
    """Whether a delimiter in the password has pushed the real host out of its place."""
    in_path = "@" in parts.path and bool(parts.netloc) and parts.scheme != "unix"
    return in_path or bool(parts.fragment) or any("@" in key for key in query)


def _misplaced_option(parts: SplitResult, query: dict[str, str]) -> bool:
    """It may be a password, which would then be shown as part of a host, a database or another option."""
    values = (value for key, value in query.items() if "password" not in key.lower())
    in_value = any(re.search(r"[;?]\w*password=", value, re.IGNORECASE) for value in values)
    return in_value or bool(re.search(r"[&;]\w+=", parts.netloc.rpartition("@")[2] + parts.path))
