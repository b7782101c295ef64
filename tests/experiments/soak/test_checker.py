"""Tests the verdict on a small valid run, and on that run with each invariant violated."""

import json
import sqlite3
from importlib.resources import files

import numpy as np
import pytest

from experiments.soak import run_files
from experiments.soak.history_checker import INVARIANT_QUERIES, check_history
from experiments.soak.schedule import AGENTS, FailureRound, InjectedFailure, SoakSchedule
from experiments.soak.verdict import evaluate_run
from fognode.wire.tensors import to_tensor
from fognode.wire.v1 import fogward_pb2 as pb

EXPECTED_PROBABILITIES = np.array([[1 - 1e-6, 1e-6], [1 - 1.03e-6, 1.03e-6], [0.2, 0.8]], "<f4")
TIMED_OUT = {"code": "timed_out", "message": "too late"}


class StoredRun:
    """Tasks a and b succeed, b after a refusal and a lost attempt. Task c has a short timeout and
    expires.
    """

    def __init__(self, directory):
        self.directory, self.log = directory, []
        self.history = sqlite3.connect(directory / run_files.HISTORY_FILE, isolation_level=None)
        schema = files("orchestrator.history").joinpath("schema.sql").read_text()
        # Without the constraints, which a checker must not rely on.
        self.run_sql(f"PRAGMA synchronous=OFF; {schema.replace(' UNIQUE', '')}")
        self.events = [
            {"event": "proved", "fault": 0, "at": 10.5, "evidence": "it ended"},
            {"event": "finished"},
        ]
        self.process_samples = []
        self.log_submission("b", [1])
        self.log_reply("b", at=5, code="history_unwritable", message="full")
        for number, (task, rows) in enumerate([("a", [0]), ("b", [1]), ("c", [2])], 1):
            self.log_submission(task, rows, short_timeout=task == "c")
            self.run_sql(f"INSERT INTO tasks VALUES ({number}, '{task}', 'press', x'00', 10, 40)")
        self.complete_task(1, "a", [0])
        self.complete_task(2, "b", [1])
        self.fail_task(3, "c")
        self.run_sql(
            "INSERT INTO attempts VALUES (1, 'pi-1', 0, 10, 11, NULL),"
            " (2, 'pi-2', 0, 10, 10, 'gone'), (2, 'pi-1', 0, 10, 11, NULL)"
        )

    def run_sql(self, script):
        self.history.executescript(script)

    def log_submission(self, task, rows, short_timeout=False):
        entry = {"machine": "press", "rows": rows, "hasty": short_timeout}
        self.log.append({"event": "sent", "task": task, "at": 1, **entry})

    def log_reply(self, task, at=12, **fields):
        self.log.append({"event": "told", "task": task, "at": at, **fields})

    def get_last_reply(self, task):
        return [entry for entry in self.log if (entry["event"], entry["task"]) == ("told", task)][
            -1
        ]

    def record_result(self, number, result):
        self.run_sql(f"DELETE FROM outcomes WHERE task = {number}")
        row = number, result.SerializeToString()
        self.history.execute("INSERT INTO outcomes VALUES (NULL, ?, 11, ?)", row)

    def complete_task(self, number, task, rows):
        classes = EXPECTED_PROBABILITIES[rows].argmax(1)
        prediction = pb.Prediction(
            classes=classes.astype("<i2").tobytes(),
            probabilities=to_tensor(EXPECTED_PROBABILITIES[rows]),
            status=bytes(len(rows)),
        )
        self.record_result(
            number, pb.Result(task_id=task, prediction=prediction, node="pi-1", class_names="xy")
        )
        fields = {"labels": ["xy"[c] for c in classes], "status": ["ok"] * len(rows)}
        self.log_reply(
            task, node="pi-1", probabilities=EXPECTED_PROBABILITIES[rows].tobytes().hex(), **fields
        )

    def fail_task(self, number, task):
        self.record_result(number, pb.Result(task_id=task, error=pb.Error(**TIMED_OUT)))
        self.log_reply(task, **TIMED_OUT)

    def save(self):
        kill = InjectedFailure(number=0, kind="kill", target="serve", delay_s=0)
        rounds = [FailureRound(after_tasks=1, faults=[kill], hold_s=0)]
        schedule = SoakSchedule(seed=0, tasks=3, rounds=rounds)
        (self.directory / run_files.SCHEDULE_FILE).write_text(schedule.model_dump_json())
        np.savez(
            self.directory / run_files.EXPECTED_PROBABILITIES_FILE, press=EXPECTED_PROBABILITIES
        )
        logs = run_files.CLIENT_LOG, run_files.FAILURE_LOG, run_files.PROCESS_METRICS_LOG
        for name, entries in zip(logs, (self.log, self.events, self.process_samples), strict=True):
            (self.directory / name).write_text(
                "".join(json.dumps(entry) + "\n" for entry in entries)
            )
        return self.directory


@pytest.fixture
def run(tmp_path):
    stored_run = StoredRun(tmp_path)
    yield stored_run
    stored_run.history.close()


def predict_from_rows(rows):
    """The reply matches the history, so only the expected probabilities reveal the error."""

    def corrupt(run):
        run.log.remove(run.get_last_reply("a"))
        run.complete_task(1, "a", rows)

    return corrupt


def alter_reply(task, **fields):
    return lambda run: run.get_last_reply(task).update(fields)


def add_conflicting_reply(run):
    run.log_submission("a", [0])
    run.log_reply("a", **TIMED_OUT)


def fail_long_timeout_task(run):
    run.log.remove(run.get_last_reply("a"))
    run.fail_task(1, "a")


CORRUPTIONS = [
    (
        "damaged",
        "PRAGMA writable_schema=ON; UPDATE sqlite_schema"
        " SET sql = 'CREATE INDEX attempts_by_task ON attempts (sent_at)'"
        " WHERE name = 'attempts_by_task'",
    ),
    ("lost", "DELETE FROM tasks WHERE id = 'a'; DELETE FROM outcomes WHERE task = 1"),
    ("never ended", "DELETE FROM outcomes WHERE task = 3"),
    ("ended twice", "INSERT INTO outcomes SELECT NULL, task, at, result FROM outcomes LIMIT 1"),
    (
        "ended twice",
        "INSERT INTO tasks VALUES (4, 'c', 'press', x'00', 10, 40);"
        "INSERT INTO outcomes SELECT NULL, 4, at, result FROM outcomes WHERE task = 3",
    ),
    ("never sent", "INSERT INTO tasks VALUES (4, 'd', 'press', x'00', 10, 40)"),
    ("outcome of no task", "INSERT INTO outcomes SELECT NULL, 9, at, result FROM outcomes LIMIT 1"),
    ("misfiled", "UPDATE outcomes SET task = 3 - task WHERE task < 3"),
    ("misfiled", "UPDATE tasks SET machine = 'lathe' WHERE id = 'c'"),
    ("neither answer nor error", lambda run: run.record_result(3, pb.Result(task_id="c"))),
    ("never told", alter_reply("c", code="unreachable")),
    ("left waiting", lambda run: run.log_submission("a", [0])),
    ("told otherwise", alter_reply("a", labels=["y"])),
    ("told otherwise", alter_reply("a", node="cloud")),
    ("told otherwise", alter_reply("a", status=["untrusted"])),
    ("told otherwise", alter_reply("a", probabilities=EXPECTED_PROBABILITIES[1].tobytes().hex())),
    ("told otherwise", alter_reply("c", code="input_lost")),
    ("told otherwise", add_conflicting_reply),
    ("told otherwise", "DELETE FROM outcomes WHERE task = 1"),
    ("refused though accepted", "UPDATE tasks SET accepted_at = 2 WHERE id = 'b'"),
    ("another input's answer", predict_from_rows([1])),
    ("another input's answer", predict_from_rows([0, 0])),
    ("not one answering attempt", "UPDATE attempts SET lost = NULL, node = 'pi-1'"),
    ("not one answering attempt", "DELETE FROM attempts WHERE task = 1"),
    ("not one answering attempt", "UPDATE attempts SET node = 'pi-3'"),
    ("overdue", "UPDATE outcomes SET at = 1000 WHERE task = 3"),
    ("failed though patient", fail_long_timeout_task),
]


def test_verdict_valid_run_passes_with_counts(run):
    verdict = evaluate_run(run.save())
    assert (verdict.verdict, verdict.faults) == ("pass", {"kill serve": 1})
    assert verdict.tasks.errors == {
        "recorded errors": {"timed_out": 1},
        "passing errors": {"history_unwritable": 1},
    }
    figures = verdict.tasks.figures
    assert figures["results"] == figures["results held against their input"] == 2
    assert figures["open across a restart"] == 3


@pytest.mark.parametrize(("rule", "corrupt"), CORRUPTIONS)
def test_verdict_corrupted_run_fails(run, rule, corrupt):
    corrupt(run) if callable(corrupt) else run.run_sql(corrupt)
    assert rule in check_history(run.save(), []).broken
    assert evaluate_run(run.directory).verdict == "fail"


def test_corruptions_cover_every_invariant():
    assert {rule for rule, _ in CORRUPTIONS} == INVARIANT_QUERIES.keys()


def test_verdict_unverified_failure_is_inconclusive(run):
    run.events[0]["evidence"] = None
    assert evaluate_run(run.save()).verdict == "inconclusive"


def test_verdict_interrupted_run_is_inconclusive_and_stuck_plant_fails(run):
    run.events.pop()
    run.log.remove(run.get_last_reply("a"))
    assert evaluate_run(run.save()).verdict == "inconclusive"
    run.events.append({"event": "stuck", "cause": "pi-1 never came back"})
    assert "pi-1 never came back" in evaluate_run(run.save()).failures[0]


def build_samples(memory=lambda tasks: 0, threads=lambda _: 0, files=lambda _: 0, pid=lambda _: 1):
    return [
        {"name": "serve", "pid": pid(n), "tasks": n, "bytes": 9e7 + memory(n)}
        | {"threads": 9 + threads(n), "files": 9 + files(n)}
        for n in range(0, 60_000, 500)
    ]


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        (build_samples(memory=lambda n: 2000 * min(n, 10_000)), "pass"),
        (build_samples(memory=lambda n: 5e7 * (n == 55_000)), "pass"),
        (build_samples(memory=lambda n: 120 * n), "fail"),
        (build_samples(threads=lambda n: n // 5000), "fail"),
        (build_samples(files=lambda n: n // 5000), "fail"),
    ],
    ids=["cache warm-up", "one spike", "memory leak", "thread leak", "file leak"],
)
def test_leak_check_fails_growth_and_passes_warm_up(run, samples, expected):
    run.process_samples = samples
    assert evaluate_run(run.save()).verdict == expected


def test_leak_check_frequently_restarted_process_is_inconclusive(run):
    run.process_samples = build_samples(
        memory=lambda n: 500 * (n % 10_000), pid=lambda n: n // 10_000
    )
    schedule = SoakSchedule(seed=0, tasks=60_000, rounds=[])
    (run.save() / run_files.SCHEDULE_FILE).write_text(schedule.model_dump_json())
    assert "serve did not run long enough for the leak check" in evaluate_run(run.directory).doubts


def test_leak_check_with_released_actor_names_covers_every_actor(run):
    actors = (
        "GatewayActor",
        "CloudNode",
        "DiagnoserActor",
        "DataActor",
        "PipelineActor",
        "NodeActor",
    )
    run.process_samples = [
        sample | {"name": name}
        for name in ("serve", "client", *AGENTS, *actors)
        for sample in build_samples()
    ]
    schedule = SoakSchedule(seed=0, tasks=60_000, rounds=[])
    (run.save() / run_files.SCHEDULE_FILE).write_text(schedule.model_dump_json())
    assert evaluate_run(run.directory).doubts == ["3 of 60,000 tasks were sent"]
