-- Checkpoints: offsets into the history, and the debouncer's alert groups. Each value is JSON.
CREATE TABLE marks (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
) STRICT;

-- One row for each notification and receiver. `episode` is the id of the group's first alarm or
-- incident, and `about` that of its latest. `fate` is the delivery status: null while pending,
-- then delivered, refused or dropped.
CREATE TABLE notices (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    receiver TEXT NOT NULL,
    id TEXT NOT NULL,
    episode TEXT NOT NULL,
    about TEXT NOT NULL,
    event TEXT NOT NULL,
    drill INTEGER NOT NULL,
    body TEXT NOT NULL,
    queued_at REAL NOT NULL,
    fate TEXT,
    ended_at REAL
) STRICT;
CREATE INDEX notices_by_fate ON notices (fate, receiver);
