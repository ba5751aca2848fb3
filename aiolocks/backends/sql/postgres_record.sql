-- What has been added since the first release: a ticket's details, a step that does not read the whole queue, and what
-- it takes to notice that the server has forgotten. It changes no function of postgres_schema.sql, since older clients
-- call those. It is safe to run again.

DO $$
BEGIN
    SET LOCAL lock_timeout = '200ms';  -- while this waits for a reader, such as pg_dump, renewals wait for this
    ALTER TABLE aiolocks_tickets  -- the first four are null in a plain ticket
        ADD IF NOT EXISTS room      integer,  -- the ticket's limit
        ADD IF NOT EXISTS permits   integer,
        ADD IF NOT EXISTS nudged    bigint,   -- while this equals `expires`, a waiter has news
        ADD IF NOT EXISTS note      bytea,
        ADD IF NOT EXISTS soonest   bigint,   -- in some waiters: no ticket up to this one expires sooner
        ADD IF NOT EXISTS unflushed boolean;  -- a waiter that a crash may lose; see aiolocks_flush
    -- See aiolocks_line. It has no column of the primary key, so no plan can take one index for the other.
    CREATE INDEX IF NOT EXISTS aiolocks_order ON aiolocks_tickets (
        (CASE WHEN NOT granted THEN 2 WHEN admits < 2147483647 THEN 1 ELSE 0 END),
        (namespace || decode('ff', 'hex') || name), fence
    );
    -- The grant rule, by which older clients admit.
    CREATE OR REPLACE VIEW aiolocks_queue AS
    SELECT namespace, name, ticket, fence, granted, expires,
           sum(coalesce(permits, 1)) OVER ahead <= min(coalesce(room, admits)) OVER ahead AS due,
           lag(ticket) OVER ahead AS behind
    FROM aiolocks_tickets
    WINDOW ahead AS (PARTITION BY namespace, name ORDER BY fence ROWS UNBOUNDED PRECEDING);
END
$$;

CREATE TABLE IF NOT EXISTS aiolocks_record (
    one    boolean  PRIMARY KEY CHECK (one),
    record text     NOT NULL,
    roll   bigint[] NOT NULL  -- the badges of those yet to answer
);

-- Where the record began. Being unlogged, it is empty after a crash, in a base backup, and on any replica.
CREATE UNLOGGED TABLE IF NOT EXISTS aiolocks_seal (
    one     boolean     PRIMARY KEY CHECK (one),
    written xid         NOT NULL,  -- no longer the row's xmin once it is restored from a dump
    file    text        NOT NULL,  -- of aiolocks_tickets: TRUNCATE, or a copy of the database, gives it another
    fence   bigint      NOT NULL,  -- the sequence is below this only if it was set back
    started timestamptz NOT NULL
);

-- Until when a client behind a pooler may have a ticket. It is a sequence because TRUNCATE spares those.
CREATE SEQUENCE IF NOT EXISTS aiolocks_pooled;

-- Whoever may place tickets may use all this too.
DO $$
DECLARE
    who text;
BEGIN
    IF NOT has_sequence_privilege('aiolocks_fence', 'UPDATE') THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for sequence aiolocks_fence';
    END IF;
    FOR who IN
        SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE oid = 'aiolocks_tickets'::regclass AND privilege_type = 'INSERT'
    LOOP
        EXECUTE 'GRANT SELECT, INSERT, UPDATE ON aiolocks_format, aiolocks_record, aiolocks_seal TO ' || who;
        EXECUTE 'GRANT USAGE, UPDATE ON SEQUENCE aiolocks_fence, aiolocks_pooled TO ' || who;
    END LOOP;
END
$$;

-- It differs wherever connections cannot have lasted.
CREATE OR REPLACE FUNCTION aiolocks_run() RETURNS text LANGUAGE sql AS $$
SELECT date_part('epoch', pg_postmaster_start_time()) || ' ' || oid FROM pg_database WHERE datname = current_database()
$$;

-- The record, if there is one; whether no ticket has been lost since it began; and whether no connection has. If both,
-- it is sealed. Lock aiolocks_tickets first, or a TRUNCATE may follow the look.
-- Expired tickets are dropped only while it is whole and not `closed` for a grace period: in older data, a holder that
-- seems dead may have renewed since. Waiters stay too, since after a crash one may be an older client's holder.
CREATE OR REPLACE FUNCTION aiolocks_memory()
RETURNS TABLE (record text, roll bigint[], closed boolean, whole boolean, same_run boolean) LANGUAGE sql STABLE AS $$
SELECT r.record, r.roll, strpos(r.record, '"closed":true') > 0,
       s.file = pg_relation_filepath('aiolocks_tickets') AND s.fence <= pg_sequence_last_value('aiolocks_fence'),
       s.started = pg_postmaster_start_time()
       AND rtrim(s.file, '0123456789') = rtrim(pg_relation_filepath('aiolocks_tickets'), '0123456789')
FROM aiolocks_record r LEFT JOIN aiolocks_seal s ON s.one AND s.written = s.xmin WHERE r.one
$$;

-- A badge is the key of a shared advisory lock, which outlives the tables: 19 bits name the schema, 24 the client, and
-- 20 its lease in seconds. A client wears it while it has tickets. Behind a pooler the client is 0, and its badge stays
-- with the server's connection. Nobody can answer for that one, so it counts only if aiolocks_pooled was dropped.
CREATE OR REPLACE FUNCTION aiolocks_answers(badge bigint) RETURNS boolean LANGUAGE sql IMMUTABLE
AS $$ SELECT (badge >> 20) & 16777215 <> 0 $$;

CREATE OR REPLACE FUNCTION aiolocks_attend(badge bigint, lease bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ignored text := pg_advisory_lock_shared(badge);
    horizon bigint := aiolocks_now() + lease;
BEGIN
    IF NOT aiolocks_answers(badge) AND coalesce(pg_sequence_last_value('aiolocks_pooled'), 0) < horizon THEN
        ignored := pg_advisory_xact_lock(1634299756, -3);
        ignored := setval('aiolocks_pooled', greatest(pg_sequence_last_value('aiolocks_pooled'), horizon + lease / 16));
    END IF;
END
$$;

-- The badges of those who may have had a ticket at that moment.
CREATE OR REPLACE FUNCTION aiolocks_present(badge bigint, moment bigint) RETURNS SETOF bigint LANGUAGE sql AS $$
SELECT worn FROM pg_locks l JOIN pg_database d ON d.oid = l.database,
LATERAL (VALUES ((l.classid::bigint << 32) | l.objid::bigint)) key (worn)
WHERE (l.locktype, l.mode, l.objsubid, d.datname) = ('advisory', 'ShareLock', 1, current_database())
AND worn >> 44 = badge >> 44 AND (aiolocks_answers(worn) OR pg_sequence_last_value('aiolocks_pooled') IS NULL)
UNION
SELECT (horizon - moment) / 1000000 + 1 FROM pg_sequence_last_value('aiolocks_pooled') horizon
WHERE horizon > moment
$$;

CREATE OR REPLACE FUNCTION aiolocks_sighting(badge bigint) RETURNS text LANGUAGE sql AS $$
SELECT json_build_object(
    'record', coalesce(record, ''), 'whole', whole IS TRUE, 'same_run', same_run IS TRUE, 'run', aiolocks_run(),
    'now', moment, 'fence', coalesce(pg_sequence_last_value('aiolocks_fence'), 0),
    'used', EXISTS (SELECT FROM aiolocks_seal)
            OR pg_relation_filenode('aiolocks_record') <> 'aiolocks_record'::regclass,
    'awaited', CASE WHEN whole AND same_run THEN (SELECT max(worn & 1048575) FROM unnest(roll) worn)
                    ELSE (SELECT max(worn & 1048575) FROM aiolocks_present(badge, moment) worn) END
)::text
FROM aiolocks_now() moment LEFT JOIN aiolocks_memory() ON true
$$;

CREATE OR REPLACE FUNCTION aiolocks_lock(lease bigint, locks integer[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    each_lock integer;
    ignored text;
BEGIN
    IF current_setting('aiolocks.tuned', true) IS DISTINCT FROM 'yes' THEN  -- an empty step tunes the transaction
        PERFORM aiolocks_step('', '', 0, false, '', lease, '{}', '{}', '{}', '{}', '{}', '{}', '{}', '{}', true);
    END IF;
    -- Held until the commit, so a name's tickets become visible in the order of their fences.
    FOREACH each_lock IN ARRAY locks LOOP
        ignored := pg_advisory_xact_lock(1634299756, each_lock);
    END LOOP;
    LOCK aiolocks_tickets IN ROW EXCLUSIVE MODE;
END
$$;

-- Where there is a synchronous standby, every commit still waits for it.
CREATE OR REPLACE FUNCTION aiolocks_skip_flush() RETURNS text LANGUAGE sql AS $$
SELECT CASE current_setting('synchronous_standby_names') WHEN '' THEN set_config('synchronous_commit', 'off', true) END
$$;

-- Undoes that. Nobody may enter on a ticket that a crash could lose, since older clients wait out no grace period.
-- So a step that grants an unflushed ticket flushes, which covers every earlier commit. An heir enters unasked, and so
-- is never left unflushed but in the commit of the ticket that it follows.
CREATE OR REPLACE FUNCTION aiolocks_flush() RETURNS text LANGUAGE sql AS $$
SELECT CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END
$$;

-- `seen` is the time of the sighting that the amendment rests on.
CREATE OR REPLACE FUNCTION aiolocks_visit(
    badge bigint, lease bigint, known text, amendment text, begins boolean, settled boolean, seen bigint
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    ignored text := aiolocks_lock(lease, '{-2}');
    memory record;
    raised bigint;
BEGIN
    SELECT * INTO memory FROM aiolocks_memory();
    IF coalesce(memory.record, '') = known AND begins THEN
        raised := greatest(aiolocks_now(), (SELECT max(fence) FROM aiolocks_tickets));
        IF raised > coalesce(pg_sequence_last_value('aiolocks_fence'), 0) THEN
            ignored := setval('aiolocks_fence', raised);
        END IF;
        INSERT INTO aiolocks_format SELECT 1 WHERE NOT EXISTS (SELECT FROM aiolocks_format);
        INSERT INTO aiolocks_record  -- after a clean restart, those who cannot answer need not be waited out
        VALUES (true, amendment, ARRAY(
            SELECT worn FROM aiolocks_present(badge, seen) worn WHERE memory.whole IS NOT TRUE OR aiolocks_answers(worn)
        ))
        ON CONFLICT (one) DO UPDATE SET record = excluded.record, roll = excluded.roll;
        INSERT INTO aiolocks_seal VALUES (
            true, (txid_current() % 4294967296)::text::xid, pg_relation_filepath('aiolocks_tickets'), raised,
            pg_postmaster_start_time()
        )
        ON CONFLICT (one) DO UPDATE
        SET (written, file, fence, started) = (excluded.written, excluded.file, excluded.fence, excluded.started);
    ELSIF memory.record = known AND memory.whole AND memory.same_run THEN
        UPDATE aiolocks_record SET roll = array_remove(roll, badge)
        WHERE settled AND badge = ANY (roll) AND aiolocks_answers(badge);
        UPDATE aiolocks_record SET record = amendment WHERE amendment <> '';
    END IF;
    PERFORM pg_notify('aiolocks_' || (badge >> 44), ' ' || badge) FROM aiolocks_memory() m
    WHERE m.whole AND m.same_run AND m.record = amendment;
    RETURN aiolocks_sighting(badge);
END
$$;

-- The details that a batch brings.
CREATE OR REPLACE FUNCTION aiolocks_extras(extras text)
RETURNS TABLE (name bytea, ticket text, label bytea, room integer, permits integer, note bytea, stay bigint)
LANGUAGE plpgsql AS $$  -- as plain SQL it would be inlined, and decode each again for every row that it is joined to
BEGIN
    RETURN QUERY SELECT decode(e ->> 0, 'hex'), e ->> 1, decode(e ->> 2, 'hex'), (e ->> 3)::integer, (e ->> 4)::integer,
                        decode(e ->> 5, 'hex'), (e ->> 6)::bigint
    FROM jsonb_array_elements(extras::jsonb) e;
END
$$;

-- A name's tickets, by aiolocks_order. The standing is 0 for a reader that holds, 1 for a holder with a limit, and 2
-- for a waiter. The name has no ticket below the `floor`. To start there skips the deleted ones, which stay in the
-- index until a vacuum, and for as long as any snapshot is open.
CREATE OR REPLACE FUNCTION aiolocks_line(space bytea, line bytea, floor bigint) RETURNS TABLE (
    standing integer, fence bigint, place tid, ticket text, room integer, permits integer, expires bigint,
    soonest bigint, unflushed boolean
) LANGUAGE sql STABLE AS $$
SELECT CASE WHEN NOT granted THEN 2 WHEN admits < 2147483647 THEN 1 ELSE 0 END,
       fence, ctid, ticket, coalesce(room, admits), coalesce(permits, 1), expires, soonest, unflushed
FROM aiolocks_tickets
WHERE namespace || decode('ff', 'hex') || name = space || decode('ff', 'hex') || line AND fence >= floor
$$;

-- When a holder, or a waiter up to the fence `ceiling`, may first expire. It reads back to a waiter whose `soonest` is
-- after the `horizon`, and leaves one if that was far. Such a bound stays true, since tickets join at the back and
-- renewals only put expiry off.
CREATE OR REPLACE FUNCTION aiolocks_soonest(
    space bytea, line bytea, floor bigint, horizon bigint, ceiling bigint = 9223372036854775807, OUT bound bigint
) LANGUAGE plpgsql AS $$
DECLARE
    waiter record;
    tail tid;
    walked bigint := 0;
BEGIN
    FOR waiter IN
        SELECT place, expires, soonest FROM aiolocks_line(space, line, floor) WHERE standing = 2 AND fence <= ceiling
        ORDER BY fence DESC
    LOOP
        tail := coalesce(tail, waiter.place);
        walked := walked + 1;
        bound := least(bound, waiter.expires);
        EXIT WHEN waiter.soonest > horizon;
    END LOOP;
    IF waiter.soonest > horizon THEN
        bound := least(bound, waiter.soonest);
    ELSE
        SELECT least(bound, min(expires)), walked + count(*) INTO bound, walked
        FROM aiolocks_line(space, line, floor) WHERE standing IN (0, 1);
    END IF;
    IF walked > 8 THEN
        UPDATE aiolocks_tickets SET soonest = bound WHERE ctid = tail;
    END IF;
END
$$;

-- One item of an answer, which is JSON but for its brackets and the last comma. `lowest` is the name's new floor.
CREATE OR REPLACE FUNCTION aiolocks_item(
    ticket text, fence bigint, granted boolean, lowest bigint = NULL, behind text = NULL, recheck bigint = NULL
) RETURNS text LANGUAGE sql STABLE
AS $$ SELECT json_build_array(ticket, fence, granted, behind, recheck, lowest)::text || ',' $$;

-- Admits those that are due. It gives an item for each of the caller's that it admits, one for each of `ours` that
-- still waits, and one with no fence for the floor of the name of the ticket `about`.
-- It drops the dead only for the sake of `ours`, since every other waiter has been told when to look again.
CREATE OR REPLACE FUNCTION aiolocks_settle(
    space bytea, line bytea, floor bigint, caller text, about text, ours text[], moment bigint, horizon bigint
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    answer text := '';
    head record;
    taken bigint := 0;
    tightest integer;
    readers boolean;  -- some hold, and are yet to be counted
    holder text;  -- the last, unless that may be a reader
    lowest bigint;
    waits boolean;
    flushes boolean;
    bound bigint;
    ignored text;
BEGIN
    -- The grant rule, from the holders on. Readers that hold are counted only against a limit, and up to it.
    <<walk>> FOR part IN 0..1 LOOP  -- the second begins past those readers
        FOR head IN
            SELECT standing, fence, place, ticket, room, permits, unflushed FROM aiolocks_line(space, line, floor)
            WHERE standing IN (part, 1, 2) ORDER BY standing, fence
        LOOP
            lowest := least(lowest, head.fence);
            tightest := least(tightest, head.room);
            IF tightest = 2147483647 THEN
                readers := true;
                CONTINUE walk WHEN head.standing = 0;
            ELSIF readers AND head.standing = 2 THEN
                SELECT taken + head.permits + count(*), false INTO taken, readers
                FROM (SELECT FROM aiolocks_line(space, line, floor) WHERE standing = 0 LIMIT tightest) counted;
            ELSE
                taken := taken + head.permits;
            END IF;
            IF head.standing = 1 THEN
                holder := CASE part WHEN 0 THEN head.ticket END;
                CONTINUE;
            END IF;
            waits := taken > tightest;
            EXIT walk WHEN waits;
            UPDATE aiolocks_tickets SET granted = true WHERE ctid = head.place;
            holder := head.ticket;
            flushes := flushes OR head.unflushed;
            IF starts_with(holder, caller || ':') THEN
                answer := answer || aiolocks_item(holder, head.fence, true);
            ELSE
                ignored := pg_notify('aiolocks_' || split_part(holder, ':', 1), holder || ' ' || head.fence);
            END IF;
        END LOOP;
        EXIT;
    END LOOP;
    IF flushes THEN  -- and then none is needed until the whole queue has had its turn
        ignored := aiolocks_flush();
        UPDATE aiolocks_tickets SET unflushed = false
        WHERE ctid = ANY (ARRAY(SELECT place FROM aiolocks_line(space, line, floor) WHERE standing = 2 AND unflushed));
    END IF;
    IF waits AND ours <> '{}' THEN
        SELECT aiolocks_soonest(space, line, floor, horizon, max((
            SELECT fence FROM aiolocks_tickets WHERE (namespace, name, ticket) = (space, line, id)
        ))) INTO bound FROM unnest(ours) id;
        IF bound <= moment THEN
            DELETE FROM aiolocks_tickets WHERE ctid = ANY (ARRAY(
                SELECT place FROM aiolocks_line(space, line, floor) WHERE standing IN (0, 1, 2) AND expires <= moment
            ));
            ignored := aiolocks_flush();  -- one that a crash brought back could still be renewed
            RETURN answer || aiolocks_settle(space, line, floor, caller, about, ours, moment, horizon);
        END IF;
        SELECT concat(answer, string_agg((
            SELECT aiolocks_item(t.ticket, t.fence, false, NULL, coalesce(ahead.ticket, holder), bound - moment)
            FROM aiolocks_tickets t LEFT JOIN LATERAL (
                SELECT ticket FROM aiolocks_line(space, line, floor) WHERE standing = 2 AND fence < t.fence
                ORDER BY fence DESC LIMIT 1
            ) ahead ON true
            WHERE (t.namespace, t.name, t.ticket) = (space, line, id) AND NOT t.granted
        ), '')) INTO answer FROM unnest(ours) id;
    END IF;
    RETURN answer || aiolocks_item(about, NULL, false, lowest);
END
$$;

-- One client's batch, in one statement, so that a client that stops keeps nobody waiting. Its arrays have an item for
-- each step: withdrawals up to `drops`, of which those after `gone` stay; renewals up to `keeps`; and then placings.
-- A later item about a ticket replaces an earlier one. A sighting comes last, as an item with no ticket.
-- The record is read after the names are locked, so no other step on them falls between the check and the placing.
-- Rows are found by a subquery each, since the plan of a join may read the whole table if it was once small.
CREATE OR REPLACE FUNCTION aiolocks_batch(
    space bytea, caller text, attempt bigint, in_doubt boolean, caller_label bytea, lease bigint, locks integer[],
    names bytea[], tickets text[], floors bigint[], limits integer[], claims bigint[],
    gone integer, drops integer, keeps integer, put_apart boolean,
    badge bigint, known text, idle boolean, extras text, durable boolean
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    ignored text := aiolocks_lock(lease, locks);
    answer text := '';
    moment bigint := aiolocks_now();
    steps integer := cardinality(names);
    sealed boolean;
    drops_dead boolean;
    stale boolean;
    superseded boolean;
    dropped integer := 0;
    placed integer := 0;  -- on names that had no tickets
    claim record;
BEGIN
    SELECT true, NOT m.closed, m.record <> known,
           EXISTS (SELECT FROM aiolocks_reconnects r WHERE r.owner = caller AND r.generation > attempt)
    INTO sealed, drops_dead, stale, superseded FROM aiolocks_memory() m WHERE m.whole AND m.same_run;
    stale := stale IS NOT false;
    IF (keeps > drops AND (sealed OR aiolocks_answers(badge))) OR (steps > keeps AND NOT stale) THEN
        ignored := aiolocks_attend(badge, lease);
    ELSIF idle AND sealed THEN  -- else a grace period could end before a missing ticket's owner had seen it
        ignored := pg_advisory_unlock_all();
    END IF;
    IF stale THEN
        floors := array_fill(0, ARRAY[steps]);
    ELSIF NOT durable THEN
        ignored := aiolocks_skip_flush();
    END IF;
    IF in_doubt THEN
        INSERT INTO aiolocks_reconnects AS r VALUES (caller, attempt, moment + lease + 120000000)
        ON CONFLICT (owner) DO UPDATE SET generation = greatest(r.generation, attempt), expires = excluded.expires;
    END IF;

    FOR pass IN 0..1 LOOP  -- in the second, a revoked ticket goes under its other id, even if it was to stay
        EXIT WHEN dropped = drops;
        WITH done AS (
            DELETE FROM aiolocks_tickets WHERE ctid = ANY (ARRAY(
                SELECT (
                    SELECT ctid FROM aiolocks_tickets
                    WHERE (namespace, name, ticket) = (space, names[i], repeat('!', pass) || tickets[i])
                ) FROM generate_series(1, CASE pass WHEN 0 THEN gone ELSE drops END) i
            ))
            RETURNING aiolocks_item(ticket, 0, false) AS item
        )
        SELECT concat(answer, string_agg(item, '')), count(*) INTO answer, dropped FROM done;
    END LOOP;
    IF caller = '' THEN  -- an eviction: tell the owners
        PERFORM pg_notify('aiolocks_' || split_part(id, ':', 1), id || ' 0') FROM unnest(tickets) id;
    END IF;

    IF claims <> '{}' AND NOT (stale OR superseded) THEN
        FOR claim IN  -- one at a time, so that each counts the permits of those before
            SELECT * FROM unnest(names, tickets, claims, limits) s (name, ticket, fence, admits)
            LEFT JOIN aiolocks_extras(extras) USING (name, ticket) WHERE s.fence > 0 ORDER BY s.fence DESC
        LOOP
            INSERT INTO aiolocks_tickets
            SELECT space, claim.name, claim.ticket, claim.fence, claim.admits, true, moment, moment + lease,
                   coalesce(claim.label, caller_label), claim.room, claim.permits
            WHERE NOT EXISTS (
                SELECT FROM aiolocks_tickets o
                WHERE (o.namespace, o.name, o.ticket) = (space, claim.name, '!' || claim.ticket)
            ) AND (
                SELECT coalesce(sum(coalesce(o.permits, 1)), 0) + coalesce(claim.permits, 1)
                       <= least(min(coalesce(o.room, o.admits)), coalesce(claim.room, claim.admits))
                FROM aiolocks_tickets o
                WHERE (o.namespace, o.name) = (space, claim.name) AND o.granted AND o.fence > claim.fence
                AND o.expires > moment
            )
            ON CONFLICT DO NOTHING;
        END LOOP;
    END IF;

    IF keeps > gone THEN
        WITH done AS (
            UPDATE aiolocks_tickets SET expires = moment + lease WHERE ctid = ANY (ARRAY(
                SELECT (
                    SELECT ctid FROM aiolocks_tickets WHERE (namespace, name, ticket) = (space, names[i], tickets[i])
                ) FROM generate_series(gone + 1, keeps) i
            ))
            RETURNING aiolocks_item(ticket, fence, granted) AS item
        )
        SELECT concat(answer, string_agg(item, '')) INTO answer FROM done;
    END IF;

    IF steps > keeps AND NOT (stale OR superseded) THEN
        IF put_apart THEN
            WITH done AS (  -- a ticket that is alone on its name is granted, and is the floor
                INSERT INTO aiolocks_tickets
                SELECT space, names[i], tickets[i], nextval('aiolocks_fence'), limits[i], true, moment, moment + lease,
                       caller_label
                FROM generate_series(keeps + 1, steps) i
                WHERE (
                    SELECT true FROM aiolocks_line(space, names[i], floors[i]) WHERE standing IN (0, 1, 2) LIMIT 1
                ) IS NULL
                RETURNING aiolocks_item(ticket, fence, true, fence) AS item
            )
            SELECT concat(answer, string_agg(item, '')), count(*) INTO answer, placed FROM done;
        END IF;
        IF placed < steps - keeps THEN
            WITH done AS (
                INSERT INTO aiolocks_tickets AS t
                SELECT space, names[i], tickets[i], nextval('aiolocks_fence'), limits[i], false, moment, moment + lease,
                       caller_label
                FROM generate_series(keeps + 1, steps) i
                WHERE (  -- a placing that is sent again may have been revoked meanwhile
                    SELECT true FROM aiolocks_tickets
                    WHERE (namespace, name, ticket) = (space, names[i], '!' || tickets[i])
                ) IS NULL
                ON CONFLICT (namespace, name, ticket) DO UPDATE SET expires = excluded.expires
                WHERE t.expires <> excluded.expires
                RETURNING aiolocks_item(ticket, fence, granted) AS item
            )
            SELECT concat(answer, string_agg(item, '')) INTO answer FROM done;
        END IF;
    END IF;

    IF extras <> '[]' THEN  -- before anyone is admitted, since permits count
        FOR claim IN SELECT *, ticket = ANY (tickets[1:drops]) AS leaves FROM aiolocks_extras(extras) LOOP
            UPDATE aiolocks_tickets
            SET (label, room, permits, note) = (claim.label, claim.room, claim.permits, claim.note),
                expires = moment + CASE WHEN claim.leaves THEN claim.stay ELSE greatest(lease, claim.stay) END
            WHERE (namespace, name, ticket) = (space, claim.name, claim.ticket);
        END LOOP;
        WITH waiters AS (  -- their way may clear sooner than they were told
            UPDATE aiolocks_tickets SET nudged = expires, soonest = NULL WHERE ctid = ANY (ARRAY(
                SELECT unnest(ARRAY(SELECT place FROM aiolocks_line(space, name, 0) WHERE standing = 2))
                FROM (SELECT DISTINCT name FROM unnest(names[gone + 1:drops]) name) staying
            )) AND (nudged IS DISTINCT FROM expires OR soonest IS NOT NULL)
            RETURNING ticket
        )
        SELECT count(pg_notify('aiolocks_' || split_part(ticket, ':', 1), ticket || ' 0')) INTO ignored FROM waiters;
    END IF;

    IF placed < steps THEN  -- a renewal looks further ahead, so that its waiter need not look again before the next
        SELECT concat(answer, string_agg(aiolocks_settle(
            space, names[i], floors[i], caller, tickets[i],
            ARRAY(SELECT tickets[j] FROM unnest(array_positions(names, names[i])) j WHERE j > drops AND drops_dead),
            moment, moment + lease / 2 * (keeps > drops)::integer
        ), '')) INTO answer
        FROM generate_series(1, steps) i WHERE array_position(names, names[i]) = i
        AND (SELECT true FROM aiolocks_line(space, names[i], floors[i]) WHERE standing = 2 LIMIT 1);
    END IF;
    IF stale AND caller <> '' THEN
        RETURN answer || aiolocks_item('', 0, false, NULL, aiolocks_sighting(badge));
    END IF;
    RETURN answer;
END
$$;

-- Short cuts for plain tickets of one name, which are all placed or all withdrawn. Each does what aiolocks_batch would,
-- or else has changed nothing and returns null.
CREATE OR REPLACE FUNCTION aiolocks_place(
    lock_id integer, space bytea, line bytea, ids text[], floor bigint, caller text, known text,
    limits integer[], lease bigint, caller_label bytea, attempt bigint, badge bigint
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    ignored text := pg_advisory_xact_lock(1634299756, lock_id);
    moment bigint := aiolocks_now();
    answer text;
    waits boolean;  -- there is a waiter, so these must wait too; null if the name has no tickets
    ahead text;
    bound bigint;  -- if it `waits`, as aiolocks_soonest gives it
    lazy boolean;
    placed bigint;
BEGIN
    SELECT tail.standing = 2, tail.ticket, CASE WHEN tail.standing = 2 AND tail.soonest > moment THEN tail.soonest END,
           pg_advisory_lock_shared(badge)
    INTO waits, ahead, bound, ignored
    FROM aiolocks_memory() m LEFT JOIN (
        SELECT * FROM aiolocks_line(space, line, floor) WHERE standing IN (0, 1, 2)
        ORDER BY standing DESC, fence DESC LIMIT 1
    ) tail ON true
    WHERE m.whole AND m.same_run AND m.record = known
    AND NOT EXISTS (SELECT FROM aiolocks_reconnects r WHERE r.owner = caller AND r.generation > attempt);
    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF ahead IS NOT NULL THEN  -- one may have been sent before, and revoked since
        PERFORM FROM generate_series(2, 2 * cardinality(ids) + 1) i WHERE (
            SELECT true FROM aiolocks_tickets
            WHERE (namespace, name, ticket) = (space, line, repeat('!', i % 2) || ids[i / 2])
        );
        IF FOUND THEN
            RETURN NULL;
        ELSIF waits THEN
            bound := least(moment + lease, coalesce(bound, aiolocks_soonest(space, line, floor, moment)));
            IF bound > moment AND NOT starts_with(ahead, caller || ':') THEN
                lazy := aiolocks_skip_flush() IS NOT NULL;
            END IF;
        END IF;
    END IF;
    FOR i IN 1..cardinality(ids) LOOP
        INSERT INTO aiolocks_tickets
            (namespace, name, ticket, fence, admits, granted, since, expires, label, soonest, unflushed)
        VALUES (
            space, line, ids[i], nextval('aiolocks_fence'), limits[i], ahead IS NULL, moment, moment + lease,
            caller_label, bound, lazy
        )
        RETURNING fence INTO placed;
        IF ahead IS NULL THEN
            answer := aiolocks_item(ids[i], placed, true, placed);
        ELSIF waits THEN
            answer := concat(answer, aiolocks_item(ids[i], placed, false, NULL, ahead, bound - moment));
        END IF;
        ahead := ids[i];
    END LOOP;
    IF bound > moment OR (waits IS NULL AND cardinality(ids) = 1) THEN
        RETURN answer;
    END IF;
    RETURN concat(answer, aiolocks_settle(space, line, floor, caller, ahead, ids, moment, moment));
END
$$;

-- The floor holds only under the record that it was learned under. The answer leaves out the withdrawn.
CREATE OR REPLACE FUNCTION aiolocks_withdraw(
    lock_id integer, space bytea, line bytea, ids text[], floor bigint, caller text, known text, idle boolean
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    ignored text := pg_advisory_xact_lock(1634299756, lock_id);
    places tid[];
    crowded boolean;
BEGIN
    SELECT ARRAY(
        SELECT (SELECT ctid FROM aiolocks_tickets WHERE (namespace, name, ticket) = (space, line, id))
        FROM unnest(ids) id
    ), EXISTS (SELECT FROM aiolocks_line(space, line, floor) WHERE standing = 2)
    INTO places, crowded FROM aiolocks_record WHERE one AND record = known;
    IF NOT FOUND OR array_position(places, NULL) > 0 THEN
        RETURN NULL;
    ELSIF idle THEN
        ignored := pg_advisory_unlock_all();
    END IF;
    ignored := aiolocks_skip_flush();
    DELETE FROM aiolocks_tickets WHERE ctid = ANY (places);
    IF crowded THEN
        RETURN aiolocks_settle(space, line, floor, caller, ids[1], '{}', NULL, NULL);
    END IF;
    RETURN '';
END
$$;

-- Under another id a ticket keeps its place, and its owner, of any release, finds it gone.
CREATE OR REPLACE FUNCTION aiolocks_revoke(space bytea, lease bigint, locks integer[], names bytea[], tickets text[])
RETURNS void LANGUAGE sql AS $$
SELECT aiolocks_lock(lease, locks);
UPDATE aiolocks_tickets t SET ticket = '!' || t.ticket FROM unnest(names, tickets) s (name, ticket)
WHERE (t.namespace, t.name, t.ticket) = (space, s.name, s.ticket) AND NOT starts_with(s.ticket, '!')
RETURNING pg_notify('aiolocks_' || split_part(s.ticket, ':', 1), s.ticket || ' 0');
$$;
