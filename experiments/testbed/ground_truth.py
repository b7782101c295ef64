"""Stores the ground truth that the orchestrator must not see: injected hazards and true classes.

The tables are in the history database, so that a run is evaluated from a single file. A scenario is
scored only after `record_scenario` marks it complete, so an interrupted one can be run again.

Records are stored as JSON. A field's stored key is its `alias` if it has one, or else its name. A
field that version 0.1.0 lacks is omitted when it is empty.
"""

import operator
import sqlite3
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import Field, TypeAdapter

from experiments.testbed.gate import Gate
from fognode.wire.tensors import CLASS_INDEX_DTYPE
from fognode.write_buffer import WriteBuffer
from orchestrator.core.policy import Reflexes
from orchestrator.history.database import open_history
from orchestrator.monitoring.resilience import DEFAULT_DELTA_S, DEFAULT_THRESHOLD
from orchestrator.serving.plugin_loader import Plugin
from pipelines.arrays import Ints
from pipelines.bundle import Bundle
from pipelines.errors import InputError
from pipelines.kinds import Kind, Layer, Mode

WHOLE_PLOT_FACTORS = (Kind.NODE_FAILURE, Kind.LINK_FAILURE)
"""Slow to inject, so each combination stays active for a whole group of scenarios."""
_ROWS_PER_COMMIT = 500
_OMIT_IF_EMPTY = Field(exclude_if=operator.not_)


@dataclass(frozen=True)
class RunParameters:
    data_name: Annotated[str, Field(alias="data")]
    """The data set's display name."""
    threshold: float = DEFAULT_THRESHOLD
    delta_s: float = DEFAULT_DELTA_S
    has_standby: Annotated[bool, Field(alias="standby")] = False
    gates: tuple[Gate, ...] = ()
    design: str = ""
    planned_scenario_count: Annotated[int, Field(alias="scenarios")] = 0
    notes: tuple[str, ...] = ()
    seed: Annotated[int | None, Field(exclude_if=lambda seed: seed is None)] = None
    bundle_name: Annotated[str, _OMIT_IF_EMPTY] = ""
    """Empty if the run trained its own bundles."""
    version: Annotated[str, _OMIT_IF_EMPTY] = ""
    """Of the Fogward that ran it."""


@dataclass(frozen=True)
class RunConfig:
    parameters: Annotated[RunParameters, Field(alias="terms")]
    policies: dict[str, Reflexes]
    """Gates are evaluated on the last policy."""
    preferred_nodes: Annotated[dict[str, str], Field(alias="homes")]
    channel_cost: dict[str, dict[str, float]]
    """By machine, then channel: the macro-F1 that the fallback loses without that channel."""

    @classmethod
    def from_bundles(
        cls,
        parameters: RunParameters,
        policies: Sequence[Plugin],
        preferred_nodes: dict[str, str],
        bundles: Mapping[str, Bundle],
    ) -> Self:
        costs = {
            machine: dict(zip(bundle.channels, bundle.channel_cost.tolist(), strict=True))
            for machine, bundle in bundles.items()
        }
        reflexes = {policy.name: policy.load_class()().reflexes for policy in policies}
        return cls(parameters, reflexes, preferred_nodes, costs)


@dataclass(frozen=True)
class Scenario:
    id: str
    design_index: Annotated[int, Field(alias="number")]
    """The index in the design, which does not depend on the seed."""
    whole_plot_index: Annotated[int, Field(alias="plot")]
    machine: str
    levels: Mapping[str, int]
    modes: Annotated[Mapping[str, Mode], _OMIT_IF_EMPTY] = field(default_factory=dict)
    """By factor: the mode that the campaign's `how` chose."""
    strengths: Annotated[Mapping[str, float], _OMIT_IF_EMPTY] = field(default_factory=dict)
    """By factor: the strength that overrides its level's or its mode's."""
    sweep: Annotated[str, _OMIT_IF_EMPTY] = ""
    """The swept hazard or mode, if this scenario has it alone at one strength."""

    @property
    def whole_plot_factors(self) -> tuple[tuple[int, Mode | None, float | None], ...]:
        """The level, and the chosen mode and strength, of each of `WHOLE_PLOT_FACTORS`."""
        return tuple(
            (self.levels.get(factor, 0), self.modes.get(factor), self.strengths.get(factor))
            for factor in WHOLE_PLOT_FACTORS
        )


@dataclass(frozen=True)
class InjectedHazard:
    kind: str
    """A `Kind`, or the `module:Class` of a user's hazard."""
    layer: Layer
    level: int
    description: Annotated[str, Field(alias="what")]
    channels: tuple[str, ...] = ()
    pipelines: tuple[str, ...] = ()
    verified_effect: Annotated[str | None, Field(alias="proof")] = None
    """A description of the measured effect, or None if the hazard had no effect."""
    mode: Annotated[Mode | None, _OMIT_IF_EMPTY] = None
    strength: Annotated[float, _OMIT_IF_EMPTY] = 0.0
    """Positive for a gray failure, and for any other hazard whose strength was chosen."""


@dataclass(frozen=True)
class InjectionInterval:
    """Hazards that were active together on a machine, or on its preferred node or link."""

    id: str
    machine: str
    injections: tuple[InjectedHazard, ...]
    started_at: float
    ended_at: float
    scenario_id: Annotated[str, Field(alias="scenario")] = ""

    @property
    def layer(self) -> Layer:
        return self.injections[0].layer

    @property
    def kinds(self) -> list[str]:
        return [injection.kind for injection in self.injections]

    @property
    def modes(self) -> list[Mode]:
        return [injection.mode for injection in self.injections if injection.mode]

    @property
    def is_gray_failure(self) -> bool:
        return self.layer is Layer.CYBER_PHYSICAL and bool(self.injections[0].strength)


@dataclass(frozen=True)
class TaskContext:
    """The time, the target node and the active hazards when a task was submitted."""

    machine: str
    node: str
    submitted_at: Annotated[float, Field(alias="at")]
    interval_ids: Annotated[tuple[str, ...], Field(alias="episodes")]
    scenario_id: Annotated[str, Field(alias="scenario")] = ""
    is_scored: Annotated[bool, Field(alias="counted")] = True
    """False for tasks that only check or restore the steady state."""
    is_hazard_task: Annotated[bool, Field(alias="exposed")] = False
    """Whether the task is one of its scenario's `hazard_tasks`."""
    session_id: Annotated[str, Field(alias="sitting")] = ""
    """Changes each time that the run is resumed."""
    plugin_diagnoses: Annotated[Mapping[str, tuple[str, ...]], Field(alias="opinions")] = field(
        default_factory=dict
    )
    """By diagnoser plugin: the hazard kinds that it reported for the task."""


@dataclass(frozen=True, slots=True)
class TaskGroundTruth:
    task_id: str
    policy: str
    context: TaskContext
    true_classes: Ints
    clean_predictions: Ints
    """The unguarded pipelines' predictions for the same windows without any hazard."""


_RUN_CONFIG_ADAPTER, _SCENARIO_ADAPTER = TypeAdapter(RunConfig), TypeAdapter(Scenario)
_INTERVAL_ADAPTER, _TASK_CONTEXT_ADAPTER = TypeAdapter(InjectionInterval), TypeAdapter(TaskContext)


class GroundTruthLog:
    """Buffered, thread-safe writer of the ground-truth tables."""

    def __init__(self, history_path: Path, config: RunConfig) -> None:
        self._database = open_history(history_path, create=True)
        self._lock = threading.RLock()
        self._buffer = WriteBuffer()
        self._enqueue_row(
            "settings", 1, _RUN_CONFIG_ADAPTER.dump_json(config, by_alias=True).decode()
        )
        self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()
        self._database.close()

    def record_interval(self, interval: InjectionInterval) -> None:
        self._enqueue_row(
            "episodes", interval.id, _INTERVAL_ADAPTER.dump_json(interval, by_alias=True).decode()
        )

    def record_task(self, ground_truth: TaskGroundTruth) -> None:
        class_blobs = (
            classes.astype(CLASS_INDEX_DTYPE).tobytes()
            for classes in (ground_truth.true_classes, ground_truth.clean_predictions)
        )
        context_json = _TASK_CONTEXT_ADAPTER.dump_json(ground_truth.context, by_alias=True).decode()
        self._enqueue_row(
            "truths", ground_truth.task_id, ground_truth.policy, context_json, *class_blobs
        )

    def record_scenario(self, scenario: Scenario) -> None:
        self._enqueue_row(
            "scenarios", scenario.id, _SCENARIO_ADAPTER.dump_json(scenario, by_alias=True).decode()
        )
        self.flush()

    def flush(self) -> None:
        with self._lock:
            self._buffer.commit(self._database)

    def _enqueue_row(self, table: str, *row: object) -> None:
        with self._lock:
            self._buffer.add(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", *row)
            if len(self._buffer) >= _ROWS_PER_COMMIT:
                self.flush()


def read_run_config(database: sqlite3.Connection) -> RunConfig:
    for (text,) in database.execute("SELECT settings FROM settings"):
        return _RUN_CONFIG_ADAPTER.validate_json(text)
    raise InputError("this history holds no experiment: use the output of a campaign or demo")


def read_scenarios(database: sqlite3.Connection) -> dict[str, Scenario]:
    rows = database.execute("SELECT scenario FROM scenarios")
    scenarios = (_SCENARIO_ADAPTER.validate_json(text) for (text,) in rows)
    return {
        scenario.id: scenario
        for scenario in sorted(scenarios, key=operator.attrgetter("design_index"))
    }


def read_injection_intervals(database: sqlite3.Connection) -> list[InjectionInterval]:
    rows = database.execute("SELECT episode FROM episodes")
    return sorted(
        (_INTERVAL_ADAPTER.validate_json(text) for (text,) in rows),
        key=operator.attrgetter("started_at"),
    )


def read_task_ground_truths(database: sqlite3.Connection) -> list[TaskGroundTruth]:
    rows = database.execute("SELECT task_id, policy, occasion, truth, clean FROM truths")
    truths = (
        TaskGroundTruth(
            task_id,
            policy,
            _TASK_CONTEXT_ADAPTER.validate_json(context_json),
            *(np.frombuffer(blob, CLASS_INDEX_DTYPE) for blob in class_blobs),
        )
        for task_id, policy, context_json, *class_blobs in rows
    )
    return sorted(truths, key=lambda truth: truth.context.submitted_at)
