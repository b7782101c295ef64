-- The notifications that agents have relayed, one row for each of the plant's receivers that must
-- get it. `body` is JSON.
CREATE TABLE agent_notifications (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    at REAL NOT NULL,
    id TEXT NOT NULL,
    receiver TEXT NOT NULL,
    body TEXT NOT NULL,
    UNIQUE (id, receiver)
) STRICT;

-- A result whose prediction has one of these `probe_id` values is suspect: its node failed the next
-- known-answer probe. `at` is when the gateway learnt that.
CREATE TABLE revoked_probes (
    probe_id INTEGER PRIMARY KEY,
    at REAL NOT NULL,
    node TEXT NOT NULL,
    reason TEXT NOT NULL
) STRICT;
CREATE INDEX revoked_probes_by_time ON revoked_probes (at);

-- Each machine's last change of bundle. After a rollout, `previous_bundle` is the digest that it
-- replaced. After a rollback of a bundle in service, `failed_bundle` is that bundle's digest.
CREATE TABLE bundle_changes (
    machine TEXT PRIMARY KEY,
    at REAL NOT NULL,
    previous_bundle TEXT NOT NULL,
    failed_bundle TEXT NOT NULL
) STRICT;

-- What operators did. `action` is JSON. `machine` is empty for a reload, and `target` is the alarm
-- id, channel, label or bundle. `ends_at` is `at`, or the end of a shelving or of a channel's time
-- out of service. It is NULL while the channel is out of service.
CREATE TABLE operator_actions (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    at REAL NOT NULL,
    ends_at REAL,
    kind TEXT NOT NULL,
    machine TEXT NOT NULL,
    target TEXT NOT NULL,
    action TEXT NOT NULL
) STRICT;
CREATE INDEX operator_actions_by_end ON operator_actions (ends_at);
CREATE INDEX operator_actions_by_machine ON operator_actions (machine);
CREATE INDEX operator_actions_by_target ON operator_actions (target);

-- Finds one machine's tasks in a period, however many other tasks there are.
CREATE INDEX tasks_by_machine ON tasks (machine, accepted_at);
