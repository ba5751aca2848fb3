"""MySQL and MariaDB: URLs, logins, rights, odd settings and load. Real MySQL runs the tests that name it."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import ssl
import time
from functools import partial

import pymysql
import pytest

import aiolocks
from aiolocks import timing
from aiolocks.backends import Settings
from aiolocks.backends.sql import mysql, myurl
from aiolocks.backends.sql.database import Change, eviction, read
from aiolocks.backends.sql.mywire import MyWire
from aiolocks.backends.sql.pace import Pace

from ..helpers import Contention, Holder, emptied, enqueue, eventually, is_free, soon
from ..lab.relay import Relay
from ..lab.servers import HOST, MariaDb, MySql, mysql_client
from ..lab.sites import Site
from ..test_load import count_in_turn

SERVERS = {"mariadb": MariaDb, "mysql": MySql}
on_both, on_mariadb = pytest.mark.on("mariadb", "mysql"), pytest.mark.on("mariadb")


class Database:
    """A new one on a shared server, with a connection as root."""

    def __init__(self, site, name):
        self.site, self.name, self.url = site, name, site.url.removesuffix("locks") + name
        self.admin = pymysql.connect(host=HOST, port=site.ports[0], user="root", autocommit=True, ssl_disabled=True)
        self.sql(f"CREATE DATABASE {name}", f"USE {name}")

    def sql(self, *statements):
        with self.admin.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)
            return cursor.fetchall()

    async def client(self, name, *arguments, script=None):
        path = SERVERS[self.site.name].program(name)
        return await asyncio.to_thread(mysql_client, path, self.site.ports[0], *arguments, self.name, script=script)

    def relay(self):
        return Relay(Site(self.site.name, self.url, self.site.ports))


@pytest.fixture
def database(site, namespace):
    with (database := Database(site, namespace)).admin:
        yield database


@pytest.fixture
async def start(site, own):
    """Starts a server of the site's make."""

    async def start(*settings):
        return await own(await asyncio.to_thread(SERVERS[site.name], *settings))

    return start


@contextlib.asynccontextmanager
async def bare(url, namespace):
    """A connection with no core above it."""
    login = myurl.parse(url)
    connection = await mysql.MySql.connect(login, login.hosts[0], Settings(30, namespace, "", "own"), None, list)
    try:
        yield connection
    finally:
        connection.abort()


@pytest.mark.parametrize(
    ("query", "level"),
    [
        ("charset=utf8mb4&connect_timeout=10&connection_limit=5&parseTime=true", "preferred"),
        ("ssl-mode=DISABLED", "off"),
        ("ssl_disabled=true", "off"),
        ("unix_socket=/tmp/socket", "off"),
        ("ssl-mode=REQUIRED", "required"),
        ("sslaccept=accept_invalid_certs", "required"),
        ("ssl_cert={own}", "required"),
        ("ssl-mode=VERIFY_CA&ssl-ca={ca}", "authority"),
        ("sslMode=PREFERRED&ssl_ca={ca}", "authority"),
        ("ssl_ca={ca}&ssl_check_hostname=false", "authority"),
        ("ssl_ca={ca}", "host"),
        ("sslcert={ca}&sslaccept=strict", "host"),
        ("ssl_mode=VERIFY_IDENTITY&ssl_ca={ca}", "host"),
        ("ssl_ca={ca}&ssl_verify_cert=true&ssl_verify_identity=true", "host"),
        ('ssl={{"rejectUnauthorized":true}}', "host"),
    ],
)
def test_options_ask_for_the_strictest_that_they_may_mean(certificates, query, level):
    ca, own = certificates
    login = myurl.parse(f"mysql://me@a/db?{query.format(ca=ca, own=own)}")
    tls = login.arguments["ssl"]
    found = "preferred" if login.tls_is_optional else tls and ("required", "authority", "host")[
        (tls.verify_mode == ssl.CERT_REQUIRED) + tls.check_hostname
    ]  # fmt: skip
    assert (found or "off") == level


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("", "name a database"),
        ("/db?sslidentity=me.p12", "sslidentity"),
        ("/db?ssl-crl=list.pem", "ssl-crl"),
        ("/db?tls_version=TLSv1.3", "tls_version"),
        ("/db?read_default_file=my.cnf", "read_default_file"),
        ("/db?ssl=Amazon+RDS", "ssl-ca"),
        ("/db?ssl-mode=DISABLED&sslaccept=strict", "both on and off"),
        ("/db?ssl-mode=VERIFY_CA&ssl_mode=DISABLED", "twice"),
        ("/db?ssl-mode=VERIFY_CA&ssl-mode=DISABLED", "twice"),
        ("/db?ssl_ca=/nowhere", "TLS files"),
        ("/db?server-public-key-path=/nowhere", "server-public-key-path"),
        ("/db?connect_timeout=soon", "seconds"),
    ],
)
def test_a_url_that_cannot_be_honoured_is_refused(rest, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        aiolocks.connect(f"mysql://me:hunter2@a{rest}")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("scheme", ["mysql", "mysql+pymysql", "mariadb", "mariadb+asyncmy"])
def test_schemes(scheme):
    shown = repr(aiolocks.connect(f"{scheme}://me:hunter2@a/db"))
    assert shown == f"<Client {scheme.partition('+')[0]}://a:3306/db namespace='aiolocks'>"


@pytest.mark.parametrize("old_eof", [False, True])
async def test_a_reply_may_come_a_byte_at_a_time(old_eof):
    end = b"\xfe\xff\0\x08\0" if old_eof else b"\xfe\0\0\x08\0\0\0"
    columns = [b"\0" * 20 + bytes([kind]) + b"\0" * 5 for kind in (8, 252, 8)]
    row = b"\00242\xfc\0\1" + b"x" * 256 + b"\xfb"
    packets = [b"\3", *columns, *[end] * old_eof, row, end, b"\0\xfc\0\1\0\2\0\0\0"]
    wire, replies = MyWire("test", old_eof), []
    wire.pending.append(replies.append)
    for byte in b"".join(len(each).to_bytes(4, "little") + each for each in packets):
        wire.data_received(bytes([byte]))
    assert replies == [[[42, b"x" * 256, None]]]


@on_both
async def test_logins_and_names_on_a_server_with_odd_settings(site, start, open_client, certificates):
    ca, own = certificates
    server = await start(
        f"sql-mode=ANSI,NO_BACKSLASH_ESCAPES,PAD_CHAR_TO_FULL_LENGTH,TRADITIONAL{',ORACLE' * (site.name == 'mariadb')}",
        "default-time-zone=+13:00", "transaction-isolation=READ-UNCOMMITTED", "autocommit=0", "completion-type=CHAIN",
        "log-bin=log", "binlog-format=STATEMENT", "character-set-server=latin1", "default-storage-engine=MyISAM",
        "init-connect=SET sql_safe_updates = 1, sql_select_limit = 1, max_join_size = 1, character_set_results = utf16",
    )  # fmt: skip
    secret = "pässwörd→"
    server.sql(f"CREATE USER me IDENTIFIED BY '{secret}'", "GRANT ALL ON locks.* TO me")
    url = server.url.replace("root@", "me@")

    async def token():
        return secret

    if site.name == "mariadb":
        with pytest.raises(aiolocks.BackendError, match="offers none"):
            await open_client(f"{url}?ssl-mode=REQUIRED", password=token).names()
    else:  # with nothing cached, the password must travel by TLS or by RSA
        with pytest.raises(aiolocks.BackendError, match="key retrieval"):
            await open_client(f"{url}?ssl=false&allowPublicKeyRetrieval=false", password=token).names()
    for query in ["ssl-mode=DISABLED", "", f"unix_socket={server.socket}"]:
        server.sql("FLUSH PRIVILEGES")
        assert await open_client(f"{url}?{query}", password=token).names() == []
    with pytest.raises(aiolocks.BackendError, match="Access denied") as refusal:
        await soon(open_client(url, password="hunter2").names(), 5)
    assert type(refusal.value) is aiolocks.BackendError and "hunter2" not in str(refusal.value)

    (server.folder / "own.pem").write_bytes(own.read_bytes())
    server.settings += [f"ssl-cert={server.folder}/own.pem", f"ssl-key={server.folder}/own.pem"]
    server.sql("ALTER USER me REQUIRE SSL")
    await asyncio.to_thread(lambda: (server.stop(), server.start()))
    for wrong in [f"{url}?ssl=true", f"{url.replace(HOST, 'localhost')}?ssl_ca={ca}"]:
        with pytest.raises(aiolocks.BackendError, match="TLS"):
            await open_client(wrong, password=secret).names()
    client, other = (open_client(each, password=secret, label="'\\😀") for each in (f"{url}?ssl_ca={ca}", url))
    names = sorted(["a", "A", "a ", "á", "a\0", "😀", "😁", "'\\\"", "😀" * 256, "😀" * 255 + "😁"])
    async with client.lock_all(names):
        assert await other.names() == names and await other.names("a") == ["a", "a\0", "a "]
        [entry] = (await other.inspect("'\\\"")).holders
        assert entry.label == "'\\😀" and abs(entry.since.timestamp() - time.time()) < 600
        waiting = await enqueue(client, other.lock("a "))
    assert await (await soon(waiting)).release()
    assert not server.sql("SELECT 1 FROM information_schema.innodb_trx WHERE trx_rows_locked")


@on_both
async def test_a_user_who_may_not_create_is_given_a_step_that_works(database, open_client):
    user, url = database.name, database.url.replace("root@", f"{database.name}@")
    database.sql(f"CREATE USER {user}", f"GRANT SELECT, INSERT, UPDATE, DELETE ON {user}.* TO {user}")
    for script in "", read("mysql_schema.sql"):
        await database.client("mysql", script=script.encode())
        with pytest.raises(aiolocks.BackendError, match=r"no permission.*mysql_schema\.sql") as refusal:
            await open_client(url).lock("x").acquire()
    database.sql(str(refusal.value).partition("then: ")[2].replace("<database>", user).replace("<user>", user))
    assert await is_free(open_client(url))


@on_mariadb
async def test_many_clients_make_the_tables_at_once(database, open_client):
    clients = [open_client(database.url) for _ in range(6)]
    holds = await asyncio.gather(*(client.lock("x").try_acquire() for client in clients))
    assert sum(hold is not None for hold in holds) == 1


@on_mariadb
async def test_it_works_at_a_round_trip_of_300_ms(database, open_client):
    with database.relay() as relay:
        relay.lag = 0.15
        async with open_client(relay.url).lock("x", timeout=20) as hold:
            await asyncio.sleep(1.5)
        assert not hold.lost


@on_mariadb
async def test_a_batch_that_meets_a_locked_row_is_undone_and_sent_again(database, open_client):
    client = open_client(database.url, lease=60)
    assert await is_free(client)
    database.sql("BEGIN", "SELECT * FROM aiolocks_fences FOR UPDATE")
    taking = asyncio.create_task(client.lock_all(["x", "y"]).acquire())
    await asyncio.sleep(2.5)  # longer than the server lets it wait
    database.sql("COMMIT")
    assert await (await soon(taking)).release()
    await emptied(client)


@on_both
async def test_a_batch_that_is_held_up_holds_up_no_other_name(database, open_client):
    client, other = open_client(database.url, namespace="n"), open_client(database.url, namespace="n")
    hold = await client.lock("x").acquire()
    [[ticket]] = database.sql("SELECT ticket FROM aiolocks_tickets WHERE granted")
    database.sql("BEGIN", f"SELECT * FROM aiolocks_tickets WHERE ticket = '{ticket.decode()}' FOR UPDATE")
    await hold.release()
    async with asyncio.timeout(10):  # in which they would get ten turns, if they had to wait for its tries
        for name in range(30):
            assert await is_free(other, f"y{name}")
    database.sql("COMMIT")
    assert await is_free(other)


@on_mariadb
async def test_a_client_that_stops_amid_its_batches_keeps_nobody_waiting(connect, process, tmp_path):
    (counter := tmp_path / "counter").write_text("0")
    client, busy = await connect(), await process("count", counter, 5, 10**6)
    await eventually(lambda: (tmp_path / "counter.fences").exists(), 20)
    for _ in range(20):
        busy.send_signal(signal.SIGSTOP)
        assert await is_free(client, "another")
        busy.send_signal(signal.SIGCONT)
        await asyncio.sleep(0.003)


@on_both
async def test_a_withdrawal_behind_a_poll_is_applied_though_the_process_has_ended(database, namespace, open_client):
    assert await is_free(client := open_client(database.url))
    [[record]] = database.sql("SELECT record FROM aiolocks_lives")
    async with bare(database.url, namespace) as connection:
        keys = {"own:1": b"x"}
        await connection.ask(connection.step, Change("own", 1, False, False, {}, {}, keys, [1], record.decode()))
        database.sql("LOCK TABLES aiolocks_lives WRITE")  # so that the poll is answered to a closed socket
        connection.granted(keys, list)
        connection.step(Change("own", 1, False, True, keys, {}, {}, [], record.decode()), list)
        connection._transport.pause_reading()
        with socket.socket() as dead:
            os.dup2(dead.fileno(), connection.fileno())
        database.sql("UNLOCK TABLES")
    assert await is_free(client)


@on_mariadb
async def test_a_hand_over_and_a_poll_read_only_the_head_of_the_queue(database, namespace, open_client):
    assert await is_free(open_client(database.url))
    [[record]] = database.sql("SELECT record FROM aiolocks_lives")
    async with bare(database.url, namespace) as connection:

        async def reads(*request):
            count = partial(connection._rows, "SHOW SESSION STATUS LIKE 'Handler_read_%'")
            before = await count()
            await connection.ask(*request)
            return sum(int(new) - int(old) for (name, old), (_, new) in zip(before, await count(), strict=True))

        def change(drop=(), put=()):
            drop, put = (dict.fromkeys(map("own:{}".format, each), b"x") for each in (drop, put))
            return Change("own", 1, False, False, drop, {}, put, [1] * len(put), record.decode())

        for batch in itertools.batched(range(1000), mysql.MySqlBackend.batch_size, strict=True):
            await connection.ask(connection.step, change(put=batch))
        idle = await reads(lambda done: done([]))
        assert await reads(connection.step, change(drop=[0], put=[1000])) - idle < 50
        assert await reads(connection.granted, {"own:2": b"x"}) - idle < 50
        assert await reads(connection.granted, {"own:999": b"x"}) - idle < 300


@on_both
async def test_a_poll_counts_the_clients_ahead_and_a_new_wait_ends_a_long_pause(database, open_client, monkeypatch):
    seen, saw = [], Pace.saw
    holder, other, last = (open_client(database.url) for _ in range(3))
    async with holder.lock("x"):
        hold = await holder.lock("y").acquire()
        waiters = [await enqueue(holder, client.lock("x")) for client in (holder, other, other)]
        monkeypatch.setattr(timing, "HOLDERS_LOOK", 600)
        monkeypatch.setattr(Pace, "saw", lambda pace, *facts: (seen.append(facts[1]), saw(pace, *facts)))
        monkeypatch.setattr(Pace, "pause", lambda pace, *_: 600 * (pace._ahead == 2))
        waiters.append(await enqueue(holder, last.lock("x")))
        await eventually(lambda: 2 in seen)
        elsewhere = await enqueue(holder, last.lock("y"))
        await hold.release()
        assert await (await soon(elsewhere)).release()
        for waiter in waiters:
            waiter.cancel()


@pytest.mark.parametrize("turn", [0.001, 0.004])
def test_ten_times_the_clients_ahead_take_at_most_twice_the_polls(turn):
    def polls(clients):
        pace, now, count = Pace(), 0, 0
        while now < clients * turn:
            pace.saw("own:1", clients - 1 - int(now / turn), now)
            now, count = now + max(pace.pause("own:1", now, now), timing.FIRST_MYSQL_POLL), count + 1
        assert now < (clients + 1) * turn
        return count

    assert polls(80) <= 2 * polls(8)


@on_mariadb
async def test_a_claim_or_a_repeated_placing_undoes_no_later_step(database, namespace, open_client):
    client, record = open_client(database.url), ""

    async def step(epoch=1, keep=None, put=None, limit=1):
        change = Change("own", epoch, True, False, {}, keep or {}, put or {}, [limit] * len(put or {}), record)
        change.claims = dict.fromkeys(change.keep, (1, limit))
        return [row[0] for row in await connection.ask(connection.step, change)], change.sighting

    async with bare(database.url, namespace) as connection:
        async with client.lock("taken"), client.semaphore("roomy", 3), client.semaphore("full", 3, permits=3):
            stored, seen = await step(keep={"own:1": b"x"})
            record = seen.record
            assert stored == []
            assert await step(keep={"own:1": b"x"}, epoch=0) == ([], None)
            assert await step(keep={"own:1": b"x", "own:2": b"taken"}) == (["own:1"], None)
            assert await step(keep={"own:3": b"roomy", "own:4": b"full"}, limit=3) == (["own:3"], None)
        await connection.ask(connection.step, eviction({"own:1": b"x"}, revokes=True))
        assert await step(keep={"own:1": b"x"}) == await step(put={"own:1": b"x"}) == ([], None)
        assert [entry.fence for entry in (await client.inspect("x")).holders] == [1]


@on_both
async def test_details_revocation_and_sweeping(database, open_client):
    client, other = open_client(database.url), open_client(database.url, lease=1)
    holder = await Holder.of(client.semaphore("x", 3, permits=2, label="heavy"))
    waiting = await enqueue(client, other.semaphore("x", 3, permits=2, min_hold=0.5))
    assert [(each.label, each.limit, each.permits) for each in (await other.inspect("x")).holders] == [("heavy", 3, 2)]
    assert await soon(other.force_release("x")) == 1 and holder.hold.lost
    hold, began = await soon(waiting), time.monotonic()
    waiting = await enqueue(client, client.lock("x"))
    assert await hold.release() and await (await soon(waiting)).release() and time.monotonic() - began > 0.3
    await (await client.lock_all(map(str, range(250)), min_hold=0.2).acquire()).release()

    async def swept():
        return not await client.names() and database.sql("SELECT COUNT(*) FROM aiolocks_tickets") == ((1,),)  # the seal

    await eventually(swept)


@pytest.mark.heavy
@on_both
async def test_three_processes_lose_no_update(process, tmp_path):
    await count_in_turn(process, tmp_path, 3, 4, 15)


@on_mariadb
async def test_killed_connections_cost_nothing(database, open_client):
    async with Contention([open_client(database.url) for _ in range(2)]) as contention:
        for verb in "QUERY", "CONNECTION":
            others = "SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND id <> CONNECTION_ID()"
            for [number] in database.sql(others):
                with contextlib.suppress(pymysql.MySQLError):
                    database.sql(f"KILL {verb} {number}")
            await contention.goes_on()
    assert not contention.losses


@on_mariadb
@pytest.mark.parametrize("fact", [(b"wsrep_on", b"ON"), (b"group_replication_single_primary_mode", b"OFF")])
async def test_a_server_with_several_primaries_is_refused(site, open_client, monkeypatch, fact):
    monkeypatch.setattr(mysql, "_SURVEY", f"{mysql._SURVEY}; SELECT '{fact[0].decode()}', '{fact[1].decode()}'")
    with pytest.raises(aiolocks.BackendError, match="one primary"):
        await open_client(site.url).lock("x").acquire()
