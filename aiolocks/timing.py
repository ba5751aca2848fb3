"""Every span of time that the library chooses, with its reason. Shares are of a lease; the rest are seconds."""

# Shares, on which safety rests
RENEWAL = 1 / 3  # between renewals, so that one can be lost to an outage of this length
VALID = 5 / 6  # for which a confirmation is trusted; the rest is for the body to stop, and for clocks' drift
FRESH = 2 / 3  # the age of the oldest confirmation to enter on, which leaves time for a renewal
CLEAN_UP = 1 / 12  # before a body is cancelled again, or a command killed: half of what it has left

# Waiting
FIRST_ANSWER = 4.0  # that a try, or a first connection, waits for the server: under the 5 s promised
LAST_ANSWER = 0.5  # that a wait outlasts its timeout for the server's first word, lest a free lock seem busy
MOST_DEFERRED = 4.5  # for which "not yet" counts as an answer: a restarted cluster node says it for 4 s
STALL = 0.25  # a timer this late means that our own process stood still
EXCUSE = 1.0  # that the server is given after a stall, since its answer may lie unread
HOLDERS_WAIT = 0.75  # that a timeout waits to learn who holds the lock
YOUNG = 0.25  # before a ticket's deadlines are first reckoned: less than any of them on the shortest lease
BACKUP = 0.01  # after the loop's timer, the kernel's; any sooner, and it would wake the loop between its timers
SLACK = 0.002  # added to the time at which a ticket ahead expires, since servers count in whole ms
CHILD_WARNING = 5.0  # of waiting for a parent's block: long enough to be a deadlock, not a turn
OBSERVER = 0.1  # of each second, at most, that the loop waits for log handlers and span exporters
PING = 1.8  # that `ping` waits: under the 2 s promised, and as much as can be of a new server's first pause
WATCH = 0.4  # between looks at a watched name, so that a change shows within a second

# Notes
LONG_WAIT = 1.0  # in a queue that stands still, before a waiter costs the server anything more
SETTLED_IN = 0.25  # before a holder notes how long it waited, which a short hold never does
FIRST_CYCLE_LOOK, LAST_CYCLE_LOOK = 0.05, 0.5  # between looks for a deadlock, two of which end one within 3 s
STAY_SLACK = 0.05  # added to a `min_hold` that is stored before the entry from which it counts

# Leaving
LEAST_CLEAN_UP = 0.5  # that a cancelled body has, however short the lease
RELEASE_WAIT = 0.9  # that an exit waits for its reply: under the second promised
POSTPONE = 0.002  # for a withdrawal that nobody waits behind: long enough to meet the next
POSTPONED_TOO_LONG = 0.02  # by when a blocked loop has left the server with an outdated holder
CLOSE_NOTICE = 0.4  # that closing gives bodies to stop
CLOSE_SILENCE = 1.0  # after which closing stops waiting for the server, so that it takes under 2 s
FAREWELL = 0.2  # for a connection's last words
NEVER = 1e9  # for a timer that is only there to be dropped
GLANCE = 0.002  # between looks at what another thread, or a closing loop, may bring about
LONGEST_GLANCE = 0.05  # added to that in a long wait, or many processes that close together would starve each other

# Connections
RETRY = 0.02  # before a step is sent again: soon for a person, seldom for a server
REFUSED = 0.1  # the same after a refusal, which takes an operator to mend
NEAR = 0.04  # a round trip that doubles the steps under way: a server applies a few hundred in that time
FLAPPING = 0.05  # a connection that lasts no longer is not dialled again at once
REDIAL = 1 / 16  # a share: an outage of a third of a lease leaves a sixth in which to get back
LONGEST_REDIAL = 0.45  # so that a restarted server is found within its grace; with several hosts, half again
FIRST_BACKOFF = 0.005  # after a refused connection; it doubles
LONGEST_BACKOFF = 0.25  # also the pause between hosts at first contact
PATIENCE = 1 / 10  # a share: three of them without a sign of life, under a third of a lease, is a dark connection
FIRST_PATIENCE = 0.4  # the most, on a long lease; it doubles each time that the server proves merely slow
HANDSHAKE_PATIENCE = 1.5  # before the round trip is known; three of them outlast FIRST_ANSWER
DOUBT = 1 / 2  # a share: for which a silent connection is kept while no other can be had, so it outlasts any blip
PASSWORD = 3.5  # for a password function: under FIRST_ANSWER, so that the server is not blamed for it
STEADY = 30.0  # a connection that lasts this long clears the server's record of slowness

# A server that forgets
RETURN = 0.95  # for clients in reach to reconnect to a server that has just come up: over LONGEST_REDIAL
ROLL_CALL = 4.0  # that a client with no tickets tries to answer one, through a failover's resets and redirections
REVISIT = 600.0  # between looks at its record, which keep the leases listed there to those in use

# Fenced transactions
ROW_WAIT = 1.0  # for a stamp's row, between looks at the lock's timeout: the least that MySQL can be told
LAST_STATEMENT = 5.0  # that a cancellation waits for a commit or a rollback: far longer than a sound database takes

# The command line, in shares
VOUCH = 1 / 50  # between the deadlines that `run` gives its keepers
KEEPER_SLACK = 1 / 40  # added to each, since news of a renewal may be one VOUCH late; with CLEAN_UP, under a sixth

# Redis
KEPT = 1.0  # the most of DOUBT: it outlasts a blip on a short lease, and a longer one has time for a handshake
RESTART_GRACE = 1.9  # from the whole second in which a server started, for holders to reconnect and hear
LOADING = 30.0  # a server with data that is no older may have spent all that time loading it
CLUSTER_START = 2.0  # for which a restarted cluster node refuses writes by itself
INFO_STANDS = 0.02  # so that a busy client does not pay for INFO in every call
TOUCH = 0.2  # between reads of a state that may be evicted, since LRU tells ages apart only by whole seconds
RECOUNT = 5.0  # between looks for new replicas without INFO, each of which stalls the connection
SURVEY = 0.1  # between looks at a cluster's slots while a node is out of reach
NODE_WAIT = 0.25  # that a question waits for one node, since another may have taken over
RUMOUR = 3.0  # in which news of a failover reaches every sentinel that is in touch
STRAGGLE = 0.02  # that the slower sentinels, or Redlock's servers, are first given
LONGEST_STRAGGLE = 0.5  # to which that doubles while a vote stays split
HOLD_BACK = 0.01  # that a Redlock ticket behind one of ours waits, to travel with that one's withdrawal

# ZooKeeper
TIDY = 0.1  # after which a node is watched, and an idle path removed: quick cycles pay for neither
HEARTBEAT = 1 / 6  # a share: between looks at whether an idle session needs a request
MAKE_ROOM = 1.0  # for a refused `lock_all` to give back its first names, before the waiters behind it are refused too
ROLLING_DEPLOY = 7 * 86400.0  # for which clients of an earlier release are taken to be about, after a sign of them
NOTE_RELEASED = 86400.0  # between notes of such signs, since each makes those clients reconnect
OVERSTAY = 0.25  # by which a twin may outlast its `min_hold`, to spare an exit the making of another
SWEEP_PER_TWIN = 0.01  # added to the pause between sweeps, each of which lists all twins
REAPING = 60.0  # between a server's looks for empty containers, in which time it removes 10,000 at most

# SQL
FIRST_POLL, LAST_POLL = 0.0002, 0.005  # between looks at a SQLite file, where no bell can be hung
SAFETY_POLL = 0.2  # the longest beside a bell, and so the most that a waiter is late behind an older client
FIRST_POOLER_POLL, LAST_POOLER_POLL = 0.002, 0.1  # the same behind a pooler, where each look is a query
FIRST_MYSQL_POLL, LAST_MYSQL_POLL = 0.001, 0.05  # the same on MySQL, near the front, where a look is a cheap query
LONGEST_TURN = 0.003  # that a waiter there sleeps for each client ahead, since quick holds may follow long ones
RESTORING = 0.1  # before a dropped MySQL table is made again, since the restore of a dump would fail on finding it
BUSY_LIMIT = 0.25  # of waiting for another process's transaction, before saying so
HURRY = 0.05  # that the loop waits for SQLite's thread to withdraw a ticket, in case the process stops next
HOLDERS_LOOK = 0.2  # between a polling holder's looks for an eviction or a loss, so a roll call takes under a second
IDLE_LOOK = 1.0  # the same with no tickets, for a closed loop, an unused bell, and deleted logs, which bar newcomers
SAME_CLOCK = 0.04  # clocks no further apart count as one: a few kernel ticks, and well within what VALID leaves
LEAST_SWEEP = 5.0  # between sweeps of expired rows, each of which reads the whole table
