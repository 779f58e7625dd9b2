-- The schema of format 1. Every timestamp is in Unix microseconds.
--
-- One row, with the last revision that was assigned to a document.
CREATE TABLE revision (value INTEGER NOT NULL) STRICT;
INSERT INTO revision VALUES (0);

-- One row for each counter set. `caller` is the subject id, `ends` is the set's expiry, and `body` is the output of
-- `CounterSet::encode`.
CREATE TABLE sheets (
    caller BLOB NOT NULL,
    scope INTEGER NOT NULL,
    ends INTEGER NOT NULL,
    body BLOB NOT NULL,
    UNIQUE (caller, scope)
) STRICT;

-- Keys, bans and signals. `shelf` is the name of the collection, and `body` is JSON.
CREATE TABLE documents (
    revision INTEGER PRIMARY KEY,
    shelf TEXT NOT NULL,
    id TEXT NOT NULL,
    body TEXT NOT NULL,
    expires INTEGER,
    UNIQUE (shelf, id)
) STRICT;
CREATE INDEX documents_by_shelf ON documents (shelf);
CREATE INDEX documents_by_expiry ON documents (expires) WHERE expires IS NOT NULL;

-- `grain` is the granularity, 'hour' or 'day', and `period` is the number of such periods since the Unix epoch.
CREATE TABLE usage (
    grain TEXT NOT NULL,
    period INTEGER NOT NULL,
    key TEXT NOT NULL,
    account TEXT NOT NULL,
    allowed INTEGER NOT NULL,
    limited INTEGER NOT NULL,
    cost INTEGER NOT NULL,
    PRIMARY KEY (grain, period, key, account)
) STRICT, WITHOUT ROWID;
-- A covering index. Otherwise SQLite prefers the primary key and scans the whole period.
CREATE INDEX usage_by_account ON usage (grain, period, account, key, allowed, limited, cost);
-- Each writer's last batch number and latest hour, which make adding a usage batch idempotent.
CREATE TABLE usage_writers (writer TEXT PRIMARY KEY, number INTEGER NOT NULL, hour INTEGER NOT NULL) STRICT;

CREATE TABLE breaches (number INTEGER PRIMARY KEY, body TEXT NOT NULL) STRICT;

CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    queue TEXT NOT NULL,
    state TEXT NOT NULL,
    request TEXT NOT NULL,
    progress TEXT NOT NULL,
    expires INTEGER
) STRICT;
CREATE INDEX jobs_in_order ON jobs (queue, state);
CREATE INDEX jobs_by_expiry ON jobs (expires) WHERE expires IS NOT NULL;

-- A separate table, so that a change of state does not rewrite the body.
CREATE TABLE job_bodies (number INTEGER PRIMARY KEY, body BLOB NOT NULL) STRICT;
CREATE TABLE leaders (queue TEXT PRIMARY KEY, holder TEXT NOT NULL) STRICT;

-- The number of jobs by queue and state. Triggers maintain it, so that reading a depth takes constant time.
CREATE TABLE depths (
    queue TEXT NOT NULL,
    state TEXT NOT NULL,
    jobs INTEGER NOT NULL,
    PRIMARY KEY (queue, state)
) STRICT, WITHOUT ROWID;

CREATE TRIGGER job_added AFTER INSERT ON jobs BEGIN
    INSERT INTO depths VALUES (new.queue, new.state, 1) ON CONFLICT DO UPDATE SET jobs = jobs + 1;
END;
CREATE TRIGGER job_moved AFTER UPDATE OF state ON jobs BEGIN
    UPDATE depths SET jobs = jobs - 1 WHERE queue = old.queue AND state = old.state;
    INSERT INTO depths VALUES (new.queue, new.state, 1) ON CONFLICT DO UPDATE SET jobs = jobs + 1;
    DELETE FROM job_bodies WHERE number = old.number AND new.state = 'done';
END;
CREATE TRIGGER job_removed AFTER DELETE ON jobs BEGIN
    UPDATE depths SET jobs = jobs - 1 WHERE queue = old.queue AND state = old.state;
    DELETE FROM job_bodies WHERE number = old.number;
END;
