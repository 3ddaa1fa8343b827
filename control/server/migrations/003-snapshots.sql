-- `record` is the JSON form of `Snapshot` in src/record.rs.
CREATE TABLE snapshots (
    id TEXT PRIMARY KEY,
    record TEXT NOT NULL
) STRICT;
