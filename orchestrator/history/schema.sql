-- Times are Unix seconds.

-- `home` is the preferred node. `bundle` is the digest of the active bundle.
CREATE TABLE machines (
    name TEXT PRIMARY KEY,
    home TEXT NOT NULL,
    policy TEXT NOT NULL,
    bundle TEXT NOT NULL
) STRICT;

-- `number` increases in order of acceptance. `digest` is a hash of the task's input.
CREATE TABLE tasks (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    machine TEXT NOT NULL,
    digest BLOB NOT NULL,
    accepted_at REAL NOT NULL,
    deadline REAL NOT NULL
) STRICT;

-- Task results. `number` increases in commit order, and the UNIQUE `task` allows one per task.
-- `result` is a serialized fognode.wire.v1.Result.
CREATE TABLE outcomes (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    task INTEGER NOT NULL UNIQUE,
    at REAL NOT NULL,
    result BLOB NOT NULL
) STRICT;
CREATE INDEX outcomes_by_time ON outcomes (at);

-- One row, the completion watermark: every task with a lower number has a result, so a restarted
-- gateway reads only the others.
CREATE TABLE settled (
    id INTEGER PRIMARY KEY,
    task INTEGER NOT NULL
) STRICT;

-- Written when the attempt ends. `mitigated` is 1 if the machine had routing overrides. `lost` is
-- the failure reason, or NULL on success. A task from a source on an agent has no attempts.
-- A hedge that was not needed has no row.
CREATE TABLE attempts (
    task INTEGER NOT NULL,
    node TEXT NOT NULL,
    mitigated INTEGER NOT NULL,
    sent_at REAL NOT NULL,
    ended_at REAL NOT NULL,
    lost TEXT
) STRICT;
CREATE INDEX attempts_by_task ON attempts (task);

-- `labels` is a JSON list with the true class of each window.
CREATE TABLE labels (
    task INTEGER PRIMARY KEY,
    at REAL NOT NULL,
    labels TEXT NOT NULL
) STRICT;

CREATE TABLE node_states (
    at REAL NOT NULL,
    node TEXT NOT NULL,
    state TEXT NOT NULL
) STRICT;
CREATE INDEX node_states_by_node ON node_states (node);

-- `metrics` is the leading columns of OBSERVED_METRICS, as little-endian float32. Recorded only
-- while a machine has `include_features` set.
CREATE TABLE samples (
    node TEXT NOT NULL,
    at REAL NOT NULL,
    metrics BLOB NOT NULL,
    PRIMARY KEY (node, at)
) STRICT;

-- Exceptions raised by mitigation policies, one row per distinct message.
CREATE TABLE complaints (
    message TEXT PRIMARY KEY,
    at REAL NOT NULL
) STRICT;

-- `incident` is the latest diagnosis, as JSON. `drill` is 1 if an injected hazard caused it, and
-- becomes 0 if it outlasts the injection. Every update gives the row a higher `revision`.
CREATE TABLE incidents (
    revision INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    closed_at REAL,
    drill INTEGER NOT NULL,
    incident TEXT NOT NULL
) STRICT;
CREATE INDEX incidents_by_closing ON incidents (closed_at);

-- Machine faults. `alarm` is JSON, and `revision` is as in `incidents`.
CREATE TABLE alarms (
    revision INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    closed_at REAL,
    drill INTEGER NOT NULL,
    alarm TEXT NOT NULL
) STRICT;
CREATE INDEX alarms_by_closing ON alarms (closed_at);

-- `state` is in_service, rolled_back or held_back, and `detail` is the reason.
CREATE TABLE rollouts (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    at REAL NOT NULL,
    machine TEXT NOT NULL,
    bundle TEXT NOT NULL,
    state TEXT NOT NULL,
    detail TEXT NOT NULL
) STRICT;

-- Hazards injected into a running plant. `subject` is a node if `on_node`, else a machine. The
-- diagnoser and the mitigators never read this table.
CREATE TABLE drills (
    subject TEXT NOT NULL,
    on_node INTEGER NOT NULL,
    kind TEXT NOT NULL,
    started_at REAL NOT NULL,
    ends_at REAL NOT NULL,
    PRIMARY KEY (subject, on_node, kind, started_at)
) STRICT;

-- Every agent that has ever run a machine's sources. Only these may report the machine's results.
CREATE TABLE duties (
    machine TEXT NOT NULL,
    node TEXT NOT NULL,
    PRIMARY KEY (machine, node)
) STRICT;

CREATE TABLE drained (
    node TEXT PRIMARY KEY,
    drained INTEGER NOT NULL
) STRICT;

CREATE TABLE mitigations (
    incident TEXT NOT NULL,
    action TEXT NOT NULL,
    subject TEXT NOT NULL,
    target TEXT NOT NULL,
    applied_at REAL NOT NULL,
    undone_at REAL,
    PRIMARY KEY (incident, action, subject, target)
) STRICT;
CREATE INDEX mitigations_by_undoing ON mitigations (undone_at);

-- The remaining tables are a campaign's ground truth. The orchestrator never reads or writes them.

-- The run's configuration: one row of JSON.
CREATE TABLE settings (
    id INTEGER PRIMARY KEY,
    settings TEXT NOT NULL
) STRICT;

-- A row is written when its scenario completes. `scenario` is JSON.
CREATE TABLE scenarios (
    id TEXT PRIMARY KEY,
    scenario TEXT NOT NULL
) STRICT;

-- Injection intervals. `episode` is JSON.
CREATE TABLE episodes (
    id TEXT PRIMARY KEY,
    episode TEXT NOT NULL
) STRICT;

-- `occasion` is JSON. `truth` and `clean` hold one little-endian int16 per window: the true class,
-- and the class that the unguarded pipelines predict without any hazard.
CREATE TABLE truths (
    task_id TEXT PRIMARY KEY,
    policy TEXT NOT NULL,
    occasion TEXT NOT NULL,
    truth BLOB NOT NULL,
    clean BLOB NOT NULL
) STRICT;
