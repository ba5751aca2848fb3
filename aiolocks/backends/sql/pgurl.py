"""PostgreSQL URLs, as libpq, SQLAlchemy, Django, Prisma, JDBC and the hosted databases spell them."""

import re
import ssl
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlencode

from .. import urls
from .pgtables import Choice

type Host = tuple[str | None, int | None]  # a name or a socket's folder. asyncpg finds what is None, as libpq would

_SSL_MODES = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"]

# In these tables, a name may be written in any case and with or without underscores.
_USED = """
    host port dbname user password passfile service application_name options search_path schema krbsrvname gsslib
    ssl sslmode sslaccept sslrootcert sslcert sslkey sslpassword sslcrl sslnegotiation
    ssl_min_protocol_version ssl_max_protocol_version
"""
_ALIASES = {
    "hostaddr": "host", "unix_sock": "host", "database": "dbname", "current_schema": "schema",
    "target_server_type": "target_session_attrs",
}  # fmt: skip

# They tune the application's own pool, time limits, driver and transactions. Ours follow from the lease.
_IGNORED = """
    connect_timeout timeout login_timeout socket_timeout command_timeout tcp_user_timeout tcp_keep_alive tcp_no_delay
    keepalives keepalives_idle keepalives_interval keepalives_count load_balance_hosts host_recheck_seconds
    pgbouncer supa connection_limit pool_timeout pool pool_mode max_connection_lifetime max_idle_connection_lifetime
    conn_max_age conn_health_checks atomic_requests autocommit disable_server_side_cursors server_side_binding
    prepared_statement_cache_size statement_cache_size max_cached_statement_lifetime max_cacheable_statement_size
    prepare_threshold prepared_statement_cache_queries rewrite_batched_inserts stringtype async_fallback
    client_encoding fallback_application_name sslcompression max_protocol_version assume_min_server_version
"""

# The values that ask for nothing more than we do, and why any other is refused.
_LIMITED = {
    "channel_binding": (
        "disable prefer",
        "asyncpg has no channel binding; to check the server, put sslmode=verify-full&sslrootcert=system in its place",
    ),
    "gssencmode": ("disable allow prefer", "asyncpg has no GSSAPI encryption; use sslmode=verify-full"),
    "target_session_attrs": ("any read-write primary master preferprimary", "locks need the primary"),
    "sslsni": ("1", "the host's name is always sent"),
    "sslcertmode": ("allow", "a client certificate is sent if there is one and the server asks for it"),
    "sslidentity": ("", "give the client's certificate and key as PEM files, in sslcert and sslkey"),
    "gssdelegation": ("0", "credentials are never delegated"),
    "min_protocol_version": ("3.0", "asyncpg speaks version 3.0"),
    "replication": ("0 false off no", "locks need an ordinary connection"),
}

# Any other option is a setting for the server, which refuses those that it does not know. A pooler might not.
_SECURITY = re.compile("ssl|tls|gss|sspi|krb|kerberos|jaas|require|auth|oauth|scram|socketfactory|directtls")


def _fold(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


_KNOWN = {_fold(name): _ALIASES.get(name, name) for name in [*_USED.split(), *_ALIASES, *_IGNORED.split(), *_LIMITED]}


@dataclass(frozen=True, slots=True)
class PgUrl:
    where: str
    hosts: list[Host]
    choice: Choice
    dsn: str = field(repr=False)  # for asyncpg, with all but the host

    @classmethod
    def parse(cls, url: str) -> PgUrl:
        jdbc, url = url.startswith("jdbc:"), f"postgresql://{url.partition('://')[2]}"
        parts = urls.parse(url, 0)
        given = _options(parts.written.query)
        hosts = _hosts(parts, given.pop("host", []), given.pop("port", []))
        modes = given.pop("sslmode", [])[-1:] + [_ssl_mode(each, jdbc) for each in given.pop("ssl", [])]
        options = {name: values[-1] for name, values in given.items()}
        for name, value in ("user", parts.username), ("password", parts.password), ("dbname", parts.path[1:]):
            if value and options.setdefault(name, value) != value:
                raise ValueError(f"the URL's option {name} differs from the one before its ?")
        _secure(options, modes)
        choice = _choice(options)
        shown = ",".join(urls.show((host or "localhost", port or 5432)) for host, port in hosts)
        database = f"/{options['dbname']}" if "dbname" in options else ""
        return cls(f"postgresql://{shown}{database}", hosts, choice, f"postgresql://?{urlencode(options)}")


def _options(query: str) -> dict[str, list[str]]:
    """Those that concern us, under asyncpg's names."""
    options: dict[str, list[str]] = {}
    for given, value in parse_qsl(query):
        name = _KNOWN.get(_fold(given), given)
        if name in _LIMITED:
            harmless, why = _LIMITED[name]
            if value.lower() not in harmless.split():
                raise ValueError(f"the URL's option {given} cannot be honoured: {why}")
        elif _fold(given) not in _KNOWN and "." not in given and _SECURITY.match(_fold(given)):
            raise ValueError(f"the URL's option {given} is not supported, and may affect security")
        elif _fold(given) == "hostaddr" and "host" in dict(parse_qsl(query)):
            raise ValueError("the URL's options host and hostaddr cannot be used together")
        elif name not in _IGNORED.split():
            options.setdefault(name, []).append(value)
    return options


def _hosts(parts: urls.Url, names: list[str], ports: list[str]) -> list[Host]:
    """Drivers differ on whether the query overrides what comes before it, so the two must not disagree."""
    written = parts.written.netloc.rpartition("@")[2].split(",")
    before: list[Host] = [
        (host if text.partition(":")[0] else None, port or None)
        for text, (host, port) in zip(written, parts.hosts, strict=True)
    ]
    hosts = [_host(each) for each in ",".join(names).split(",")] if names else before
    numbers = [_host(f":{each}")[1] for each in ",".join(ports).split(",")] if ports else [None]
    if names and len(before) == 1 and before[0][0] in (None, "localhost"):  # as Prisma puts it before a socket
        before, numbers = hosts, numbers if ports else [before[0][1]]
    if len(numbers) == 1:
        numbers *= len(hosts)
    if len(numbers) != len(hosts):
        raise ValueError("the URL must have one port, or one for each host")
    clash = any(port and number and port != number for (_, port), number in zip(hosts, numbers, strict=True))
    if hosts != before or (ports and clash):
        raise ValueError("the URL's option host or port differs from the one before its ?")
    return [(host, port or number) for (host, port), number in zip(hosts, numbers, strict=True)]


def _host(text: str) -> Host:
    if text.startswith("/"):
        return text, None
    bare = text.count(":") > 1 and not text.startswith("[")
    [(host, port)] = urls.parse(f"//[{text}]" if bare else f"//{text}", 0).hosts
    return host, port or None


def _ssl_mode(value: str, jdbc: bool) -> str:
    """For `ssl=true`, libpq only encrypts, and JDBC also checks the server."""
    if value.replace("_", "-") in _SSL_MODES:
        return value
    return ("verify-full" if jdbc else "require") if urls.flag({"ssl": value}, "ssl") else "disable"


def _secure(options: dict[str, str], modes: list[str]) -> None:
    """Where several options speak of TLS, the strictest holds."""
    modes = [mode.replace("_", "-") for mode in modes]
    if not set(modes) <= set(_SSL_MODES):
        raise ValueError(f"the URL's option sslmode must be one of {', '.join(_SSL_MODES)}")
    if accept := options.pop("sslaccept", None):
        if accept not in ("strict", "accept_invalid_certs"):
            raise ValueError("the URL's option sslaccept must be strict or accept_invalid_certs")
        root = options.pop("sslcert", None) if "sslkey" not in options else None  # to Prisma, it is the server's
        if accept == "strict":
            options.setdefault("sslrootcert", root or "system")
            modes.append("verify-full")
    if options.get("sslrootcert") == "system":
        if (bundle := ssl.get_default_verify_paths().cafile) is None:
            raise ValueError("the system has no file of root certificates: name one in sslrootcert or SSL_CERT_FILE")
        options["sslrootcert"] = bundle
        modes.append("verify-full")  # since anyone can get a certificate from those
    if modes:
        options["sslmode"] = max(modes, key=_SSL_MODES.index)


def _choice(options: dict[str, str]) -> Choice:
    """These are taken out, since a pooler would refuse or ignore them.

    A `schema` is where an application keeps its own tables, and no wish for locks that exclude nobody else.
    """
    path, schema = options.pop("search_path", ""), options.pop("schema", "")
    deliberate = bool(path or re.search("search[_-]path", options.get("options", "")))
    if schema and not deliberate:
        path = ", ".join('"{}"'.format(each.strip(' "').replace('"', '""')) for each in schema.split(","))
    return Choice(deliberate, path)
