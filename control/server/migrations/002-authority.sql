-- The one certificate authority. Its key is sealed as src/seal.rs describes.
CREATE TABLE authority (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    certificate TEXT NOT NULL,
    sealed_key TEXT NOT NULL
) STRICT;
