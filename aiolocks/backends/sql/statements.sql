-- name: version
SELECT max(version) FROM aiolocks_format

-- name: entries
SELECT label, coalesce(room, admits), fence, since, ticket, permits, note FROM aiolocks_tickets
WHERE namespace = $1 AND name = $2 AND expires > aiolocks_now() ORDER BY fence LIMIT $3

-- name: names
SELECT DISTINCT name FROM aiolocks_tickets
WHERE namespace = $1 AND name >= $2 AND name < $3 AND expires > aiolocks_now()

-- name: postgres_tables
SELECT FROM pg_settings
WHERE CASE name WHEN 'search_path' THEN set_config(name, coalesce(nullif($1, ''), reset_val), true) IS NULL END;
-- For each set: its schema, and whether it is first on the path, complete, visible to this role, and granted to it.
SELECT pg_backend_pid(), pg_is_in_recovery(), quote_ident(current_user), quote_ident(current_schema()), quote_ident(n.nspname),
       f.oid = to_regclass('aiolocks_format'),
       found AND EXISTS (SELECT FROM pg_proc WHERE (pronamespace, proname) = (n.oid, 'aiolocks_revoke')) AND EXISTS (
           SELECT FROM pg_class t JOIN pg_attribute ON attrelid = t.oid
           WHERE (t.relnamespace, t.relname, attname) = (n.oid, 'aiolocks_tickets', 'soonest')
       ),
       has_schema_privilege(n.oid, 'USAGE'), has_schema_privilege(n.oid, 'USAGE') AND allowed
FROM (SELECT) always
LEFT JOIN pg_class f ON (f.relname, f.relkind) = ('aiolocks_format', 'r') AND f.relpersistence <> 't'
LEFT JOIN pg_namespace n ON n.oid = f.relnamespace,
LATERAL (
    SELECT bool_and(c.oid IS NOT NULL), bool_and(
        CASE c.relkind WHEN 'S' THEN has_sequence_privilege(c.oid, need) ELSE has_table_privilege(c.oid, need) END
    )
    FROM (VALUES
        ('tickets', 'INSERT'), ('reconnects', 'INSERT'), ('queue', 'SELECT'), ('format', 'INSERT'),
        ('record', 'UPDATE'), ('seal', 'UPDATE'), ('fence', 'UPDATE'), ('pooled', 'UPDATE')
    ) needs (name, need) LEFT JOIN pg_class c ON (c.relnamespace, c.relname) = (n.oid, ('aiolocks_' || name)::name)
) rights (found, allowed)
ORDER BY 5

-- name: postgres_grants
GRANT USAGE ON SCHEMA {schema} TO {role};
SET search_path = {schema};
GRANT SELECT, INSERT, UPDATE, DELETE ON aiolocks_tickets, aiolocks_reconnects TO {role};
GRANT SELECT, INSERT, UPDATE ON aiolocks_format, aiolocks_record, aiolocks_seal TO {role};
GRANT SELECT ON aiolocks_queue TO {role};
GRANT USAGE, UPDATE ON SEQUENCE aiolocks_fence, aiolocks_pooled TO {role};

-- name: postgres_set_up
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL search_path = {schema};
SELECT pg_advisory_xact_lock(1634299756, -1);

-- name: postgres_no_tables
DO $$ BEGIN
    IF EXISTS (SELECT FROM pg_class WHERE (relname, relkind) = ('aiolocks_format', 'r') AND relpersistence <> 't') THEN
        RAISE duplicate_table;
    END IF;
END $$;

-- name: postgres_version
-- TRUNCATE leaves no version, until the next record begins.
SELECT coalesce(max(version), 1), aiolocks_run() FROM aiolocks_format

-- name: postgres_visit
SELECT '', 0, false, aiolocks_visit($1, $2, $3, $4, $5, $6, $7), CASE WHEN $8 THEN pg_advisory_unlock_all() END

-- name: postgres_revoke
SELECT aiolocks_revoke($1, $2, $3, $4, $5)

-- name: postgres_granted
SELECT t.ticket, t.fence * t.granted::integer
FROM aiolocks_tickets t JOIN unnest($2::bytea[], $3::text[]) s (name, ticket)
ON (t.namespace, t.name, t.ticket) = ($1, s.name, s.ticket) WHERE t.granted OR t.nudged = t.expires

-- name: postgres_sweep
WITH old AS (
    DELETE FROM aiolocks_reconnects WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM aiolocks_reconnects WHERE expires <= aiolocks_now() FOR UPDATE SKIP LOCKED
    ))
)
DELETE FROM aiolocks_tickets WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM aiolocks_tickets WHERE expires <= (SELECT aiolocks_now()) FOR UPDATE SKIP LOCKED
)) AND NOT EXISTS (SELECT FROM aiolocks_memory() WHERE closed OR whole IS NOT TRUE)

-- name: sqlite_exists
SELECT 1 FROM sqlite_master WHERE name = 'aiolocks_format'

-- name: sqlite_schema
CREATE TABLE aiolocks_clock (fence bigint NOT NULL, latest bigint NOT NULL);
INSERT INTO aiolocks_clock VALUES (0, 0);

-- name: sqlite_is_extended
SELECT 1 FROM pragma_table_info('aiolocks_clock') WHERE name = 'record'

-- name: sqlite_extend
-- Older clients name the columns that they use. In the same row, these cost a step no further page.
ALTER TABLE aiolocks_clock ADD boot text;
ALTER TABLE aiolocks_clock ADD skew bigint;
ALTER TABLE aiolocks_clock ADD inode text NOT NULL DEFAULT '';
ALTER TABLE aiolocks_clock ADD serial bigint NOT NULL DEFAULT 0;
ALTER TABLE aiolocks_clock ADD roll bigint NOT NULL DEFAULT 0;
ALTER TABLE aiolocks_clock ADD record text NOT NULL DEFAULT '';
ALTER TABLE aiolocks_clock ADD evictions bigint NOT NULL DEFAULT 0;
-- Older clients insert a ticket without naming its columns, so its details are kept beside it.
CREATE TABLE aiolocks_details (
    namespace bytea  NOT NULL,
    name      bytea  NOT NULL,
    fence     bigint NOT NULL,
    room      integer,  -- the ticket's limit
    permits   integer,
    stays     bigint,   -- until when, on the wall clock, which alone outlasts a restart of the machine
    nudged    bigint,   -- while this equals its `expires`, a waiter has news
    note      bytea,
    PRIMARY KEY (namespace, name, fence)
);
CREATE TRIGGER aiolocks_tidy AFTER DELETE ON aiolocks_tickets BEGIN
    DELETE FROM aiolocks_details WHERE (namespace, name, fence) = (old.namespace, old.name, old.fence);
END;
CREATE VIEW aiolocks_detailed AS
SELECT * FROM aiolocks_tickets LEFT JOIN aiolocks_details USING (namespace, name, fence);
-- A ticket's standing is 0 for a waiter, 1 for a holder with a limit, and 2 for a reader that holds.
CREATE VIEW aiolocks_standings AS SELECT *, granted * (1 + (admits = 2147483647)) AS standing FROM aiolocks_tickets;
CREATE INDEX aiolocks_standing ON aiolocks_tickets (namespace, name, granted * (1 + (admits = 2147483647)), expires);
CREATE INDEX aiolocks_waiters ON aiolocks_tickets (namespace, name, fence) WHERE NOT granted;
-- Older clients admit by this view.
DROP VIEW aiolocks_queue;
CREATE VIEW aiolocks_queue AS
SELECT namespace, name, ticket, fence, granted, expires,
       sum(coalesce(permits, 1)) OVER ahead <= min(coalesce(room, admits)) OVER ahead AS due,
       lag(ticket) OVER ahead AS behind
FROM aiolocks_detailed
WINDOW ahead AS (PARTITION BY namespace, name ORDER BY fence ROWS UNBOUNDED PRECEDING);

-- name: sqlite_entries
SELECT label, coalesce(room, admits), fence, since, ticket, permits, note FROM aiolocks_detailed
WHERE namespace = $1 AND name = $2 AND expires > aiolocks_now() ORDER BY fence LIMIT $3

-- name: sqlite_boot
SELECT boot, skew, latest, EXISTS (SELECT 1 FROM aiolocks_tickets) FROM aiolocks_clock

-- name: sqlite_set_boot
UPDATE aiolocks_clock SET boot = $1, skew = $2, inode = ''

-- name: sqlite_state
SELECT fence, latest, skew, inode, serial, roll, record, evictions FROM aiolocks_clock

-- name: sqlite_set_state
UPDATE aiolocks_clock SET fence = $1, latest = $2, serial = $3, record = $4, evictions = $5

-- name: sqlite_forget
UPDATE aiolocks_clock SET skew = $1, inode = $2, roll = $3

-- name: sqlite_drop_waiters
DELETE FROM aiolocks_tickets WHERE NOT granted

-- name: sqlite_sweep
DELETE FROM aiolocks_tickets WHERE expires <= $1

-- name: sqlite_outlast
UPDATE aiolocks_tickets AS t SET expires = $1 + coalesce((
    SELECT stays - $2 FROM aiolocks_details d WHERE (d.namespace, d.name, d.fence) = (t.namespace, t.name, t.fence)
), 0)

-- name: sqlite_detail
INSERT INTO aiolocks_details SELECT namespace, name, fence, $4, $5, $6, NULL, $7
FROM aiolocks_tickets WHERE namespace = $1 AND name = $2 AND ticket = $3
ON CONFLICT DO UPDATE SET stays = excluded.stays, note = excluded.note

-- name: sqlite_nudge
INSERT INTO aiolocks_details (namespace, name, fence, nudged) SELECT namespace, name, fence, expires
FROM aiolocks_tickets WHERE namespace = $1 AND name = $2 AND NOT granted
ON CONFLICT DO UPDATE SET nudged = excluded.nudged WHERE nudged IS NOT excluded.nudged

-- name: sqlite_drop
DELETE FROM aiolocks_tickets WHERE namespace = $1 AND name = $2 AND ticket = $3

-- name: sqlite_revoke
UPDATE aiolocks_tickets SET ticket = $4 WHERE namespace = $1 AND name = $2 AND ticket = $3

-- name: sqlite_keep_holder
UPDATE aiolocks_tickets SET expires = $4 WHERE namespace = $1 AND name = $2 AND ticket = $3 AND granted

-- name: sqlite_keep
UPDATE aiolocks_tickets SET expires = $4 WHERE namespace = $1 AND name = $2 AND ticket = $3
RETURNING ticket, fence, granted, NULL, NULL

-- name: sqlite_put
INSERT INTO aiolocks_tickets VALUES (
    $1, $2, $3, $4, $5, NOT EXISTS (SELECT 1 FROM aiolocks_tickets WHERE namespace = $1 AND name = $2), $6, $7, $8
)
ON CONFLICT DO UPDATE SET expires = excluded.expires
RETURNING ticket, fence, granted, NULL, NULL

-- name: sqlite_reclaim
INSERT INTO aiolocks_tickets SELECT $1, $2, $3, $4, $5, true, $6, $7, $8
WHERE NOT EXISTS (SELECT 1 FROM aiolocks_tickets WHERE namespace = $1 AND name = $2 AND ticket = $9) AND (
    SELECT total(coalesce(permits, 1)) + $11 <= min($10, coalesce(min(coalesce(room, admits)), $10))
    FROM aiolocks_detailed
    WHERE namespace = $1 AND name = $2 AND granted AND fence > $4
)
RETURNING ticket, fence, granted, NULL, NULL

-- name: sqlite_soonest
-- When the first ticket of a name expires, if it has a waiter.
SELECT min(
    (SELECT min(expires) FROM aiolocks_standings WHERE namespace = $1 AND name = $2 AND standing = 0),
    (SELECT coalesce(min(expires), 1 << 62) FROM aiolocks_standings WHERE namespace = $1 AND name = $2 AND standing = 1),
    (SELECT coalesce(min(expires), 1 << 62) FROM aiolocks_standings WHERE namespace = $1 AND name = $2 AND standing = 2)
)

-- name: sqlite_expire
DELETE FROM aiolocks_tickets WHERE namespace = $1 AND name = $2 AND expires <= $3

-- name: sqlite_holders
-- Of those with a limit: their permits, their tightest limit, and whether readers hold beside them.
SELECT total(coalesce(permits, 1)), coalesce(min(coalesce(room, admits)), 2147483647),
       EXISTS (SELECT 1 FROM aiolocks_standings WHERE namespace = $1 AND name = $2 AND standing = 2)
FROM aiolocks_standings LEFT JOIN aiolocks_details USING (namespace, name, fence)
WHERE namespace = $1 AND name = $2 AND standing = 1

-- name: sqlite_readers
SELECT count(*) FROM (SELECT 1 FROM aiolocks_standings WHERE namespace = $1 AND name = $2 AND standing = 2 LIMIT $3)

-- name: sqlite_waiters
SELECT ticket, fence, coalesce(room, admits), coalesce(permits, 1) FROM aiolocks_detailed
WHERE namespace = $1 AND name = $2 AND NOT granted ORDER BY fence

-- name: sqlite_admit
UPDATE aiolocks_tickets SET granted = true WHERE namespace = $1 AND name = $2 AND NOT granted AND fence <= $3

-- name: sqlite_behind
-- The ticket directly ahead of a waiter, unless that may be a reader that holds.
SELECT coalesce((
    SELECT ticket FROM aiolocks_tickets WHERE namespace = $1 AND name = $2 AND NOT granted AND fence < $3
    ORDER BY fence DESC LIMIT 1
), (
    SELECT ticket FROM aiolocks_standings WHERE namespace = $1 AND name = $2 AND standing = 1
    AND NOT EXISTS (SELECT 1 FROM aiolocks_standings WHERE namespace = $1 AND name = $2 AND standing = 2)
    ORDER BY fence DESC LIMIT 1
))

-- name: sqlite_granted
SELECT fence * granted, granted OR nudged = expires FROM aiolocks_detailed
WHERE namespace = $1 AND name = $2 AND ticket = $3
