CREATE TABLE flows (
    -- Never reused, because clients hold it as a cursor.
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    -- Microseconds since 1970.
    time INTEGER NOT NULL,
    sandbox TEXT NOT NULL,
    owner TEXT,
    kind TEXT NOT NULL,
    verdict TEXT NOT NULL,
    count INTEGER NOT NULL,
    -- The whole entry as JSON, without its id.
    entry TEXT NOT NULL
) STRICT;
CREATE INDEX flows_by_time ON flows (time);
CREATE INDEX flows_by_sandbox ON flows (sandbox);
CREATE INDEX flows_by_owner ON flows (owner);
