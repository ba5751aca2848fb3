"""PostgreSQL and SQLite URLs as other programs write them."""

import ssl
import traceback
from types import SimpleNamespace
from urllib.parse import parse_qsl

import pytest

import aiolocks
from aiolocks.backends.sql.pgurl import PgUrl

BUNDLE = "/roots.pem"


@pytest.fixture(autouse=True)
def system_roots(monkeypatch):
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: SimpleNamespace(cafile=BUNDLE))


@pytest.mark.parametrize(
    "query,passed",
    [
        ("ssl=prefer&connect_timeout=10&keepalives=1&keepalives_idle=30&sslrootcert=", "sslmode=prefer"),
        ("ssl=true", "sslmode=require"),
        ("ssl=false", "sslmode=disable"),
        ("ssl=true&sslmode=verify-ca", "sslmode=verify-ca"),
        ("sslMode=disable&ssl=verify_full", "sslmode=verify-full"),
        ("sslrootcert=system", f"sslmode=verify-full&sslrootcert={BUNDLE}"),
        ("sslmode=require&sslaccept=strict", f"sslmode=verify-full&sslrootcert={BUNDLE}"),
        ("sslaccept=strict&sslcert=ca.pem", "sslmode=verify-full&sslrootcert=ca.pem"),
        ("sslmode=require&sslaccept=accept_invalid_certs&sslcert=ca.pem", "sslmode=require"),
        ("sslcert=me.pem&sslkey=me.key&sslpassword=a%26b", "sslcert=me.pem&sslkey=me.key&sslpassword=a%26b"),
        ("schema=public&pgbouncer=true&connection_limit=1&pool_timeout=0&supa=base-pooler.x", ""),
        ("channel_binding=prefer&gssencmode=disable&target_session_attrs=read-write&targetServerType=primary", ""),
        ("options=endpoint%3Dep-1&prepared_statement_cache_size=0&conn_max_age=60", "options=endpoint%3Dep-1"),
        ("ApplicationName=shop&TimeZone=UTC&auth.user=1", "application_name=shop&TimeZone=UTC&auth.user=1"),
    ],
)
def test_what_asyncpg_is_given(query, passed):
    assert dict(parse_qsl(PgUrl.parse(f"postgresql://a?{query}").dsn.partition("?")[2])) == dict(parse_qsl(passed))


def test_to_jdbc_tls_means_a_checked_server():
    assert PgUrl.parse("jdbc:postgresql://a?ssl=true").dsn.endswith("sslmode=verify-full")


@pytest.mark.parametrize(
    "rest,hosts",
    [
        ("/db", [(None, None)]),
        (":6432/db", [(None, 6432)]),
        ("a:1,[::1],b/db", [("a", 1), ("::1", None), ("b", None)]),
        ("me@/db?host=a:1&host=b:2&host=::1", [("a", 1), ("b", 2), ("::1", None)]),
        ("/db?host=a,b&port=1,2", [("a", 1), ("b", 2)]),
        ("/db?host=a,b&port=1", [("a", 1), ("b", 1)]),
        ("/db?hostaddr=127.0.0.1", [("127.0.0.1", None)]),
        ("me:pw@/db?host=/cloudsql/My:region:db", [("/cloudsql/My:region:db", None)]),
        ("me@localhost:1/db?host=/run/postgresql", [("/run/postgresql", 1)]),
        ("me@%2Fcloudsql%2FMy%3Adb/db", [("/cloudsql/My:db", None)]),
    ],
)
def test_hosts(rest, hosts):
    assert PgUrl.parse(f"postgresql://{rest}").hosts == hosts


@pytest.mark.parametrize(
    "url,shown",
    [
        ("db+postgresql+psycopg2://me@server:p@ss@a/db", "postgresql://a:5432/db"),
        ("postgis://a/db", "postgresql://a:5432/db"),
        ("jdbc:postgresql://a:1/db?user=me&password=pw", "postgresql://a:1/db"),
        ("postgres://?host=a&dbname=db", "postgresql://a:5432/db"),
        ("db+sqlite:////a/b.db?timeout=20&check_same_thread=false", "sqlite:////a/b.db"),
        ("sqlite:///file:/a/b.db?mode=rwc&cache=shared&uri=true", "sqlite:////a/b.db"),
        ("sqlite:///file:///a/b.db?uri=true", "sqlite:////a/b.db"),
    ],
)
def test_schemes(url, shown):
    assert repr(aiolocks.connect(url)) == f"<Client {shown} namespace='aiolocks'>"


@pytest.mark.parametrize(
    "url,cause",
    [
        ("?sslmode=require&channel_binding=require", "channel_binding.*sslrootcert=system"),
        ("?gssEncMode=require", "gssEncMode"),
        ("?require_auth=scram-sha-256", "require_auth.*security"),
        ("?sslcrldir=/a", "sslcrldir.*security"),
        ("?sslidentity=me.p12&sslpassword=hunter2", "PEM"),
        ("?sslmode=hunter2", "sslmode must be"),
        ("?ssl=hunter2", "ssl must be"),
        ("?sslaccept=any", "sslaccept must be"),
        ("?target_session_attrs=standby", "primary"),
        ("?host=b", "host or port differs"),
        ("?port=2", "host or port differs"),
        ("?port=x", "invalid host or port"),
        ("?port=1,2", "one for each host"),
        ("?dbname=other", "dbname differs"),
        ("?password=other", "password differs"),
        ("postgresql://?host=a&hostaddr=127.0.0.1", "together"),
        ("file:./dev.db", "sqlite:///relative.db"),
        ("sqlite:///file:a?mode=memory&uri=true", "memory://"),
        ("sqlite:///file::memory:?uri=true", "memory://"),
        ("sqlite:///file:a.db?mode=ro&uri=true", "option mode"),
        ("sqlite:///file:a.db?nolock=1&uri=true", "option nolock"),
        ("sqlite+pysqlcipher://:hunter2@/a.db", "a SQLite URL is"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_cause(url, cause):
    url = f"postgresql://me:hunter2@a:1/db{url}" if url.startswith("?") else url
    with pytest.raises(ValueError, match=cause) as caught:
        aiolocks.connect(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("scheme", ["postgresql", "mysql", "zookeeper", "redlock", "redis+cluster", "redis+sentinel"])
def test_a_list_of_hosts_may_have_ipv6_addresses(scheme):
    path = "" if scheme in ("redlock", "redis+cluster") else "/app"
    where = aiolocks.backends.parse(f"{scheme}://u:se,cret@[::1]:1,b:2,[::2]:3{path}", "aiolocks").where
    assert all(host in where for host in ("[::1]:1", "b:2", "[::2]:3")) and "cret" not in where
