-- `record` is the JSON form of `Record` in src/record.rs.
CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    record TEXT NOT NULL
) STRICT;
