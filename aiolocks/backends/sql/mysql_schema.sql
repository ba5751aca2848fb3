-- For MySQL and MariaDB. A client runs each statement, and passes over those whose object exists.
-- Rows are read with SELECT ... INTO, since a subquery in SET or IF would lock them, and written by their keys.
-- So batches on different names neither wait for each other nor deadlock, and their commits share a flush.
DELIMITER //

-- Users' text is kept as UTF-8 bytes, whatever the collation. Times are in microseconds.
-- One row is no ticket, but the seal of the present life. It has no queue, and goes with the tickets if they are lost.
CREATE TABLE aiolocks_tickets (
    ticket    VARBINARY(48) PRIMARY KEY,          -- <owner>:<number>
    queue     VARBINARY(32) NOT NULL DEFAULT '',  -- a hash of the namespace and name, which are too long for a key
    fence     BIGINT,                             -- also the order of the queue
    granted   BOOL,
    revoked   BOOL NOT NULL DEFAULT FALSE,
    admits    INT,                                -- the ticket's limit
    permits   INT,
    since     BIGINT,
    expires   BIGINT,
    news      VARBINARY(20),                      -- its owner, from when it is admitted or nudged until it is renewed
    namespace VARBINARY(1024),
    name      VARBINARY(1024),
    label     BLOB,
    note      BLOB,
    seal      FLOAT,                              -- eight digits, of which a dump keeps six
    KEY in_order (queue, granted, fence),
    KEY by_expiry (queue, expires),
    KEY by_news (news)
) ENGINE = InnoDB //

-- Only the last counts. No two have the same key, so that a new one is not in the way of a dump's.
CREATE TABLE aiolocks_lives (
    began     BIGINT PRIMARY KEY,   -- above every fence of the lives before
    evictions BIGINT NOT NULL,
    record    BLOB NOT NULL,
    roll      MEDIUMBLOB NOT NULL,  -- the badges of those yet to answer, each between spaces
    run       BLOB NOT NULL,        -- differs wherever connections cannot have lasted
    home      BLOB                  -- the server, if it keeps every commit through a crash
) ENGINE = InnoDB //

-- The last fence of each stripe: the names whose hashes have the same first byte.
CREATE TABLE aiolocks_fences (
    began BIGINT, stripe INT, fence BIGINT NOT NULL, PRIMARY KEY (began, stripe)
) ENGINE = InnoDB //

-- Clients that have lately reconnected: a batch from an older connection of theirs is void.
CREATE TABLE aiolocks_reconnects (
    owner VARBINARY(20) PRIMARY KEY, generation BIGINT NOT NULL, expires BIGINT NOT NULL
) ENGINE = InnoDB //

-- A primary that is demoted keeps its connections, and would still let an administrator's account write.
CREATE PROCEDURE aiolocks_primary() SQL SECURITY INVOKER BEGIN
    IF CONCAT(@@read_only) NOT IN ('0', 'OFF') THEN
        SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 1290, MESSAGE_TEXT = 'it is read-only; locks need the primary';
    END IF;
END //

-- The present life; whether no ticket has been lost since it began; and whether no connection has. Tickets outlast a
-- run only in the same home, and if commits are durable.
CREATE PROCEDURE aiolocks_recall(
    OUT life BIGINT, OUT evicted BIGINT, OUT on_record BLOB, OUT whole BOOL, OUT same_run BOOL, OUT durable BOOL
) SQL SECURITY INVOKER BEGIN
    CALL aiolocks_primary();
    SET life = 0, evicted = 0, on_record = '', whole = FALSE, same_run = FALSE,
        durable = @@innodb_flush_log_at_trx_commit = 1 AND (@@sync_binlog = 1 OR NOT @@log_bin);
    SELECT l.began, l.evictions, l.record, l.run <=> @aiolocks_run,
           t.seal <=> 16777215 AND (l.run <=> @aiolocks_run OR (durable AND l.home <=> @aiolocks_home))
    INTO life, evicted, on_record, same_run, whole
    FROM aiolocks_lives l LEFT JOIN aiolocks_tickets t ON t.ticket = CAST(l.began AS BINARY)
    ORDER BY l.began DESC LIMIT 1;
END //

-- Take or release the named lock of each stripe. They come in order.
CREATE PROCEDURE aiolocks_lock(stripes BLOB, takes BOOL) SQL SECURITY INVOKER BEGIN
    WHILE stripes <> '' DO
        IF NOT takes THEN
            DO RELEASE_LOCK(CONCAT(@aiolocks, ' stripe ', ASCII(stripes)));
        ELSEIF NOT (GET_LOCK(CONCAT(@aiolocks, ' stripe ', ASCII(stripes)), 1) <=> 1) THEN
            SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 1205, MESSAGE_TEXT = 'another batch has taken over a second';
        END IF;
        SET stripes = SUBSTRING(stripes, 2);
    END WHILE;
END //

-- Who has tickets is told by named locks, which outlive the tables. Those cannot be listed, so each connection takes
-- the first free seat, and spells its badge with a lock for each bit: 32 name the client, and 12 its lease in seconds.
CREATE PROCEDURE aiolocks_join(badge BIGINT) SQL SECURITY INVOKER BEGIN
    DECLARE seat, place INT DEFAULT 0;
    SET @aiolocks = CONCAT('aiolocks ', LEFT(SHA2(LOWER(DATABASE()), 256), 20));
    IF @aiolocks_busy IS NULL THEN
        WHILE NOT GET_LOCK(CONCAT(@aiolocks, ' seat ', seat), 0) DO SET seat = seat + 1; END WHILE;
        WHILE badge >> place DO
            DO IF(badge >> place & 1, GET_LOCK(CONCAT_WS(' ', @aiolocks, CONNECTION_ID(), place), 0), 0);
            SET place = place + 1;
        END WHILE;
        SET @aiolocks_busy = CONCAT(@aiolocks, ' busy ', seat), @aiolocks_badge = badge;
    END IF;
    SET @aiolocks_home = CAST(CONCAT_WS(' ', @aiolocks, @@hostname, @@port, @@server_id, @@datadir) AS BINARY);
    SET @aiolocks_run = CAST(SHA2(CONCAT(@aiolocks_home, ' ', @aiolocks_started), 256) AS BINARY);
    SELECT 1 AS version, @aiolocks_run;
END //

-- The badges of the connections that have tickets.
CREATE PROCEDURE aiolocks_present(OUT badges MEDIUMBLOB) SQL SECURITY INVOKER BEGIN
    DECLARE seat, place, who, badge BIGINT DEFAULT 0;
    SET badges = '';
    WHILE seat < LEAST(@@max_connections, 4096) OR IS_USED_LOCK(CONCAT(@aiolocks, ' seat ', seat)) DO
        SET who = IS_USED_LOCK(CONCAT(@aiolocks, ' busy ', seat)), seat = seat + 1;
        IF who THEN
            SET badge = 0, place = 0;
            WHILE place < 44 DO
                SET badge = badge | (IS_USED_LOCK(CONCAT_WS(' ', @aiolocks, who, place)) <=> who) << place;
                SET place = place + 1;
            END WHILE;
            SET badges = CONCAT(badges, ' ', badge, ' ');
        END IF;
    END WHILE;
END //

-- Drop the dead, and admit by the grant rule. Of the waiters it reads only those that it admits, and one more.
CREATE PROCEDURE aiolocks_settle(hash VARBINARY(32), caller BLOB, moment BIGINT, INOUT answer LONGBLOB)
SQL SECURITY INVOKER BEGIN
    DECLARE taken, tightest, its_fence BIGINT;
    DECLARE id VARBINARY(48);
    dropping: LOOP
        SET id = NULL;
        SELECT ticket INTO id FROM aiolocks_tickets FORCE INDEX (by_expiry)
        WHERE queue = hash AND expires <= moment LIMIT 1;
        IF id IS NULL THEN LEAVE dropping; END IF;
        DELETE FROM aiolocks_tickets WHERE ticket = id;
        IF ROW_COUNT() = 0 THEN LEAVE dropping; END IF;  -- it was deleted by hand, and this snapshot still has it
    END LOOP;
    SELECT COALESCE(SUM(permits), 0), COALESCE(MIN(admits), 2147483647) INTO taken, tightest
    FROM aiolocks_tickets FORCE INDEX (in_order) WHERE queue = hash AND granted = 1;
    SET its_fence = 0;
    admitting: WHILE taken < tightest DO
        SET id = NULL;
        SELECT ticket, fence, taken + permits, LEAST(tightest, admits) INTO id, its_fence, taken, tightest
        FROM aiolocks_tickets FORCE INDEX (in_order)
        WHERE queue = hash AND granted = 0 AND fence > its_fence ORDER BY fence LIMIT 1;
        IF id IS NULL OR taken > tightest THEN
            LEAVE admitting;
        ELSEIF SUBSTRING_INDEX(id, ':', 1) = caller THEN
            UPDATE aiolocks_tickets SET granted = 1 WHERE ticket = id;
            SET answer = CONCAT(answer, ',["', id, '",', its_fence, ',1,null,null]');
        ELSE
            UPDATE aiolocks_tickets SET granted = 1, news = SUBSTRING_INDEX(id, ':', 1) WHERE ticket = id;
        END IF;
    END WHILE;
END //

-- Place a ticket at the back, or as a holder if it has a claim and later holders leave it room. Else it has no fence.
CREATE PROCEDURE aiolocks_put(
    space BLOB, hash VARBINARY(32), id VARBINARY(48), line TEXT CHARACTER SET utf8mb4, its_note BLOB,
    life BIGINT, moment BIGINT, ends_at BIGINT, OUT its_fence BIGINT, OUT is_granted BOOL
) SQL SECURITY INVOKER BEGIN
    DECLARE its_limit BIGINT DEFAULT JSON_VALUE(line, '$[5]');
    DECLARE its_permits BIGINT DEFAULT JSON_VALUE(line, '$[6]');
    DECLARE claim BIGINT DEFAULT JSON_VALUE(line, '$[7]');
    IF claim = 0 THEN
        SELECT GREATEST(COALESCE(MAX(fence), life) + 1, TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))),
               NOT EXISTS (SELECT 1 FROM aiolocks_tickets WHERE queue = hash)
        INTO its_fence, is_granted FROM aiolocks_fences WHERE began = life AND stripe = ASCII(hash);
    ELSE
        SELECT IF(SUM(permits) + its_permits > LEAST(MIN(admits), its_limit), NULL, claim), TRUE
        INTO its_fence, is_granted FROM aiolocks_tickets
        WHERE queue = hash AND granted = 1 AND fence > claim AND expires > moment;
    END IF;
    IF its_fence IS NOT NULL THEN
        UPDATE aiolocks_fences SET fence = GREATEST(fence, its_fence) WHERE began = life AND stripe = ASCII(hash);
        INSERT INTO aiolocks_tickets VALUES (
            id, hash, its_fence, is_granted, FALSE, its_limit, its_permits, moment, ends_at, NULL, space,
            UNHEX(JSON_UNQUOTE(JSON_EXTRACT(line, '$[8]'))), UNHEX(JSON_UNQUOTE(JSON_EXTRACT(line, '$[9]'))),
            its_note, NULL
        );
    END IF;
END //

-- Each line of `steps` is JSON: a verb, a queue, a ticket, its stay and note, and then what it takes to store it.
-- The answer has a row for each ticket that was found, and a later row about a ticket replaces an earlier one.
CREATE PROCEDURE aiolocks_apply(
    space BLOB, caller BLOB, lease BIGINT, steps LONGBLOB, stale BOOL, whole BOOL, life BIGINT, moment BIGINT,
    INOUT answer LONGBLOB
) SQL SECURITY INVOKER BEGIN
    DECLARE line TEXT CHARACTER SET utf8mb4;
    DECLARE verb, hash, id, ahead VARBINARY(48);
    DECLARE its_note BLOB;
    DECLARE here INT DEFAULT 1;
    DECLARE stay, ends_at, its_fence, recheck BIGINT;
    DECLARE is_granted, is_revoked, crowded BOOL;
    WHILE here < LENGTH(steps) DO
        SET line = SUBSTRING(steps, here, LOCATE(X'0A', steps, here) - here), here = here + LENGTH(line) + 1;
        SET verb = JSON_VALUE(line, '$[0]'), hash = UNHEX(JSON_VALUE(line, '$[1]'));
        IF verb = 'settle' OR verb = 'sweep' THEN
            SET crowded = verb = 'sweep';
            SELECT TRUE INTO crowded FROM aiolocks_tickets FORCE INDEX (in_order)
            WHERE queue = hash AND granted = 0 LIMIT 1;
            IF crowded AND whole THEN  -- in older data, a holder that seems dead may have renewed since
                CALL aiolocks_settle(hash, caller, moment, answer);
            END IF;
        ELSE
            SET id = UNHEX(JSON_VALUE(line, '$[2]')), stay = JSON_VALUE(line, '$[3]');
            SET its_note = UNHEX(JSON_UNQUOTE(JSON_EXTRACT(line, '$[4]'))), ends_at = moment + GREATEST(lease, stay);
            SET its_fence = NULL, is_revoked = FALSE;
            SELECT fence, granted, revoked INTO its_fence, is_granted, is_revoked
            FROM aiolocks_tickets WHERE ticket = id;

            IF its_fence IS NULL THEN
                IF verb = 'put' AND NOT stale THEN
                    CALL aiolocks_put(space, hash, id, line, its_note, life, moment, ends_at, its_fence, is_granted);
                END IF;
            ELSEIF verb = 'evict' OR verb = 'revoke' THEN
                UPDATE aiolocks_tickets SET revoked = TRUE WHERE ticket = id;
                DELETE FROM aiolocks_tickets WHERE ticket = id AND verb = 'evict';
                UPDATE aiolocks_lives SET evictions = evictions + 1 WHERE began = life;
                SET its_fence = NULL;
            ELSEIF verb <> 'drop' AND is_revoked THEN
                SET its_fence = NULL;
            ELSEIF verb <> 'drop' THEN
                UPDATE aiolocks_tickets SET expires = ends_at, note = its_note, news = NULL WHERE ticket = id;
            ELSEIF stay > 0 AND NOT is_revoked THEN  -- an heir may leave before it is granted here
                UPDATE aiolocks_tickets SET expires = moment + stay, note = its_note, news = NULL WHERE ticket = id;
                UPDATE aiolocks_tickets FORCE INDEX (in_order) SET news = SUBSTRING_INDEX(ticket, ':', 1)
                WHERE queue = hash AND granted = 0;
            ELSE
                DELETE FROM aiolocks_tickets WHERE ticket = id;
            END IF;

            IF its_fence IS NOT NULL AND (is_granted OR verb = 'drop') THEN
                SET answer = CONCAT(answer, ',["', IF(is_revoked, '!', ''), id, '",', its_fence, ',1,null,null]');
            ELSEIF its_fence IS NOT NULL THEN
                SELECT COALESCE((
                    SELECT IF(revoked, '', ticket) FROM aiolocks_tickets FORCE INDEX (in_order)
                    WHERE queue = hash AND granted = 0 AND fence < its_fence ORDER BY fence DESC LIMIT 1
                ), (
                    SELECT IF(revoked, '', ticket) FROM aiolocks_tickets FORCE INDEX (in_order)
                    WHERE queue = hash AND granted = 1 AND fence < its_fence ORDER BY fence DESC LIMIT 1
                ), ''), GREATEST(expires - moment, 0) INTO ahead, recheck
                FROM aiolocks_tickets FORCE INDEX (by_expiry) WHERE queue = hash ORDER BY expires LIMIT 1;
                SET answer = CONCAT(answer, ',["', id, '",', its_fence, ',0,"', ahead, '",', recheck, ']');
            END IF;
        END IF;
    END WHILE;
END //

-- One client's batch, or its visit if `amendment` is not null. Visits all lock stripe 0. The record is read after
-- the stripes are locked, so no other step on these names falls between the check and the placing. Nothing is sent to
-- the client before they are released, so a client that stops keeps nobody waiting.
CREATE PROCEDURE aiolocks_batch(
    space BLOB, caller BLOB, attempt BIGINT, in_doubt BOOL, lease BIGINT, stripes BLOB, steps LONGBLOB, known BLOB,
    keeps BOOL, idle BOOL, amendment BLOB, begins BOOL, settled BOOL
) SQL SECURITY INVOKER BEGIN
    DECLARE moment, life, counter, evicted, each_stripe BIGINT DEFAULT 0;
    DECLARE whole, same_run, stale, void, durable, used BOOL;
    DECLARE on_record, badges, answer LONGBLOB DEFAULT '';
    DECLARE EXIT HANDLER FOR SQLEXCEPTION BEGIN  -- it calls no procedure, for a restore may just have dropped them
        ROLLBACK;
        WHILE stripes <> '' DO
            DO RELEASE_LOCK(CONCAT(@aiolocks, ' stripe ', ASCII(stripes)));
            SET stripes = SUBSTRING(stripes, 2);
        END WHILE;
        RESIGNAL;
    END;

    CALL aiolocks_lock(stripes, TRUE);
    START TRANSACTION;
    CALL aiolocks_recall(life, evicted, on_record, whole, same_run, durable);
    SET moment = TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6));
    SET stale = NOT (whole AND same_run AND on_record = known);

    IF idle AND whole AND same_run THEN  -- else a grace period could end before a missing ticket's owner had seen it
        DO RELEASE_LOCK(@aiolocks_busy);
    ELSEIF (keeps OR NOT (stale OR idle)) AND NOT (IS_USED_LOCK(@aiolocks_busy) <=> CONNECTION_ID()) THEN
        DO GET_LOCK(@aiolocks_busy, 1);
    END IF;
    IF in_doubt THEN
        INSERT INTO aiolocks_reconnects VALUES (caller, attempt, moment + lease + 120000000) ON DUPLICATE KEY
        UPDATE generation = GREATEST(generation, attempt), expires = moment + lease + 120000000;
    END IF;
    SELECT generation > attempt INTO void FROM aiolocks_reconnects WHERE owner = caller;
    IF void IS NOT TRUE THEN
        CALL aiolocks_apply(space, caller, lease, steps, stale, whole, life, moment, answer);
    END IF;

    IF amendment IS NOT NULL OR (stale AND caller <> '') THEN
        SELECT COALESCE(MAX(fence), life) INTO counter FROM aiolocks_fences WHERE began = life;
        IF begins AND on_record = known THEN
            CALL aiolocks_present(badges);
            SELECT GREATEST(moment, counter + 1, COALESCE(MAX(fence), 0)) INTO life FROM aiolocks_tickets;
            DELETE FROM aiolocks_fences;
            DELETE FROM aiolocks_lives;
            DELETE FROM aiolocks_tickets WHERE queue = '';
            IF NOT whole THEN  -- or one might take a holder's place before it reclaims
                DELETE FROM aiolocks_tickets WHERE granted = 0;
            END IF;
            INSERT INTO aiolocks_tickets (ticket, seal) VALUES (life, 16777215);
            INSERT INTO aiolocks_lives
            VALUES (life, evicted, amendment, badges, @aiolocks_run, IF(durable, @aiolocks_home, NULL));
            WHILE each_stripe < 256 DO
                INSERT INTO aiolocks_fences VALUES (life, each_stripe, life);
                SET each_stripe = each_stripe + 1, counter = life;
            END WHILE;
        ELSEIF amendment IS NOT NULL AND NOT stale THEN
            UPDATE aiolocks_lives SET record = IF(amendment = '', record, amendment),
                roll = IF(settled, REPLACE(roll, CONCAT(' ', @aiolocks_badge, ' '), ''), roll) WHERE began = life;
        END IF;
        CALL aiolocks_recall(life, evicted, on_record, whole, same_run, durable);
        IF whole AND same_run THEN
            SELECT roll INTO badges FROM aiolocks_lives WHERE began = life;
        ELSE
            CALL aiolocks_present(badges);
        END IF;
        SELECT EXISTS (SELECT 1 FROM aiolocks_tickets) INTO used;
    END IF;
    COMMIT;
    CALL aiolocks_lock(stripes, FALSE);
    IF used IS NULL THEN
        SELECT evicted, answer;
    ELSE
        SELECT evicted, answer, on_record, badges, moment, counter, whole, same_run, used;
    END IF;
END //

CREATE PROCEDURE aiolocks_entries(hash BLOB, most INT) SQL SECURITY INVOKER BEGIN
    CALL aiolocks_primary();
    SELECT label, admits, fence, since, ticket, permits, note FROM aiolocks_tickets FORCE INDEX (in_order)
    WHERE queue = hash AND expires > TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))
    ORDER BY granted DESC, fence LIMIT most;
END //

CREATE PROCEDURE aiolocks_names(space BLOB, low BLOB, high BLOB) SQL SECURITY INVOKER BEGIN
    CALL aiolocks_primary();
    SELECT name FROM aiolocks_tickets WHERE namespace = space AND name >= low AND name < high
    AND expires > TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6));
END //

CREATE PROCEDURE aiolocks_expired(past BLOB, most INT) SQL SECURITY INVOKER BEGIN
    DECLARE moment BIGINT DEFAULT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6));
    CALL aiolocks_primary();
    DELETE FROM aiolocks_reconnects WHERE expires <= moment;
    SELECT ticket, queue FROM aiolocks_tickets WHERE ticket > past AND expires <= moment ORDER BY ticket LIMIT most;
END //

DELIMITER ;
