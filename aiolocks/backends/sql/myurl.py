"""A MySQL URL's options, as the mysql client, SQLAlchemy, Prisma and the hosted services spell them."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from .. import urls

OFF, PREFERRED, REQUIRED, VERIFY_CA, VERIFY_IDENTITY = range(5)


def _yes_no(yes: int | None, no: int | None) -> dict[str, int | None]:
    return dict.fromkeys(["true", "yes", "1", "on"], yes) | dict.fromkeys(["false", "no", "0", "off"], no)


_MODES = _yes_no(VERIFY_IDENTITY, OFF) | {
    "disabled": OFF, "disable": OFF, "preferred": PREFERRED, "prefer": PREFERRED, "required": REQUIRED,
    "require": REQUIRED, "skipverify": REQUIRED, "verifyca": VERIFY_CA, "verifyidentity": VERIFY_IDENTITY,
    "verifyfull": VERIFY_IDENTITY, "rejectunauthorizedtrue": VERIFY_IDENTITY, "rejectunauthorizedfalse": REQUIRED,
}  # fmt: skip
_HOST = _yes_no(VERIFY_IDENTITY, REQUIRED)
# What each value of each option asks for at least.
_LEVELS: dict[str, dict[str, int | None]] = {
    **dict.fromkeys(["sslmode", "ssl", "tls", "usessl"], _MODES),
    **dict.fromkeys(["sslverifyidentity", "sslcheckhostname", "sslverifyservercert"], _HOST),
    "sslaccept": {"strict": VERIFY_IDENTITY, "acceptinvalidcerts": REQUIRED},
    "sslverifycert": _yes_no(VERIFY_CA, REQUIRED),
    "ssldisabled": _yes_no(OFF, None),
}
_SYNONYMS = {
    "socket": "unixsocket", "socketpath": "unixsocket", "sslrootcert": "sslca", "sslpassword": "sslkeypassword",
    "getserverpublickey": "allowpublickeyretrieval", "allowcleartextpasswords": "enablecleartextplugin",
}  # fmt: skip
# These tune the application's own statements or its pool, and mean nothing to ours.
_UNUSED = {
    "autocommit", "binaryprefix", "characterencoding", "charset", "collation", "compress", "connectionlimit",
    "encoding", "loc", "localinfile", "maxconnectionlifetime", "maxidleconnectionlifetime", "parsetime", "pool",
    "pooltimeout", "readtimeout", "reconnect", "servertimezone", "sockettimeout", "sqlmode", "statementcachesize",
    "timezone", "useunicode", "writetimeout",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Login:
    where: str
    hosts: list[urls.Address]
    tls_is_optional: bool
    timeout: float | None
    password: str = field(repr=False)
    arguments: dict[str, Any] = field(repr=False)  # the rest of the driver's


def parse(text: str) -> Login:
    url, options = urls.parse(text, 3306), dict[str, str]()
    if not url.path[1:]:
        raise ValueError("a MySQL URL must name a database, as in mysql://user@host/database")
    for key, value in parse_qsl(url.written.query, keep_blank_values=True):
        name = "sslca" if key == "sslcert" and "sslkey" not in url.query else _plain(key)  # as Prisma means it
        if options.setdefault(_SYNONYMS.get(name, name), value) != value:
            raise ValueError(f"the URL gives the option {key!r} twice, with different values")
    socket = options.pop("unixsocket", "").strip("()")
    level, tls = _tls(options, default=OFF if socket else PREFERRED)
    arguments: dict[str, Any] = {
        "user": options.pop("user", url.username), "database": url.path[1:], "unix_socket": socket, "ssl": tls,
        # The first sends the password as it is, as for IAM tokens. The driver does so only over TLS or a unix socket.
        "enable_cleartext_plugin": urls.flag(options, "enablecleartextplugin", level >= VERIFY_CA),
        "allow_public_key_retrieval": urls.flag(options, "allowpublickeyretrieval", True),
    }  # fmt: skip
    try:
        if path := options.pop("serverpublickeypath", None):
            arguments["server_public_key"] = Path(path).read_bytes()
    except OSError as cause:
        raise ValueError(f"cannot read the URL's server-public-key-path: {cause.strerror}") from None
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", timeout := options.pop("connecttimeout", "0")):
        raise ValueError("the URL's option connect_timeout must be a number of seconds")
    password = options.pop("password", url.password or "")
    if unknown := [key for key in url.query if _plain(key) in options.keys() - _UNUSED]:
        raise ValueError(f"the MySQL option {unknown[0]!r} is not supported; docs/backends.md lists those that are")
    where = f"{url.scheme}://{url.path}?unix_socket={socket}" if socket else url.where
    return Login(where, url.hosts, level == PREFERRED, float(timeout) or None, password, arguments)


def _plain(word: str) -> str:
    return re.sub("[^a-z0-9]", "", word.lower())


def _tls(options: dict[str, str], default: int) -> tuple[int, ssl.SSLContext | None]:
    """The strictest that any option asks for. An authority is always checked, and with it the host unless told."""
    asked = []
    for name in _LEVELS.keys() & options.keys():
        if (value := _plain(options.pop(name))) not in _LEVELS[name]:
            raise ValueError(
                f"the URL's option {name} has an unknown value; use ssl-mode, with ssl-ca for an authority"
            )
        asked += [level for level in [_LEVELS[name][value]] if level is not None]
    file, folder, certificate, key, secret, ciphers = (
        options.pop(f"ssl{each}", "") or None for each in ("ca", "capath", "cert", "key", "keypassword", "cipher")
    )
    if file or folder:
        asked.append(VERIFY_CA if asked else VERIFY_IDENTITY)
    if certificate or key or ciphers:
        asked.append(REQUIRED)
    level = max(asked, default=default)
    if level and OFF in asked:
        raise ValueError("the URL has options that turn TLS both on and off")
    if not level:
        return level, None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = level == VERIFY_IDENTITY
    context.verify_mode = ssl.CERT_REQUIRED if level >= VERIFY_CA else ssl.CERT_NONE
    try:
        if file or folder:
            context.load_verify_locations(file, folder)
        elif level >= VERIFY_CA:
            context.load_default_certs()
        if certificate or key:
            context.load_cert_chain(certificate or "", key, secret or "")
        if ciphers:
            context.set_ciphers(ciphers)
    except OSError as cause:
        raise ValueError(f"cannot use the URL's TLS files or ciphers: {cause}") from None
    return level, context
