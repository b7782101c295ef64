"""Runs a local testbed in a subprocess of the pytest plugin, controlled by JSON lines.

The testbed cannot run in pytest's process, which may have the user's `pipelines/` on its import
path. A request is `[method, arguments]`, and a reply is `{"value": ...}` or `{"error": ...}`.
"""

import contextlib
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from experiments.campaign.report.summary import SummaryDict, build_incident_row
from experiments.campaign.scoring.incident_analysis import IncidentAnalyzer
from experiments.campaign.scoring.policy_metrics import score_tasks
from experiments.campaign.scoring.run_evaluation import RunVerdict, check_steady_state
from experiments.campaign.scoring.run_history import RunHistory
from experiments.testbed.datasets import MachineDatasets
from experiments.testbed.ground_truth import (
    WHOLE_PLOT_FACTORS,
    InjectionInterval,
    RunParameters,
    Scenario,
)
from experiments.testbed.hazards.inject import inject_hazards
from experiments.testbed.hazards.spec import FAIR_MODES, HazardSpec
from experiments.testbed.local_testbed import start_local_testbed
from experiments.testbed.washout import (
    STEADY_STATE_TASK_COUNT,
    run_all_washouts,
    run_gray_failure_washout,
    run_washout,
    submit_and_wait,
)
from fognode.wire.version import VERSION
from orchestrator.mitigation.policy_registry import resolve_policy
from orchestrator.monitoring.resilience import DEFAULT_THRESHOLD
from orchestrator.serving.plugin_loader import Plugin, wrap_plugin_errors
from orchestrator.serving.ray_runtime import start_local_ray
from pipelines.data.dataset import ReadOptions
from pipelines.errors import InputError
from pipelines.formatting import format_suggestion
from pipelines.hazards.catalogue import CHANNEL_HAZARDS, LEVELS_BY_HAZARD, get_strength_range
from pipelines.hazards.strengths import parse_mode
from pipelines.kinds import Mode


class FixtureServer:
    """Only the first machine sends tasks. The other machines' nodes are its failover targets."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._hazard_stacks: list[contextlib.ExitStack] = []
        self._intervals: list[InjectionInterval] = []
        """The hazards that were injected since the last washout."""

    def start_testbed(
        self,
        run_directory: str,
        data: str,
        bundle: str | None,
        policy: str = "default",
        standby: bool = False,
        seed: int = 0,
        threshold: float = DEFAULT_THRESHOLD,
        train_budget_s: float = 30,
        **read_options: Any,
    ) -> None:
        datasets = MachineDatasets.from_source(
            data, ReadOptions(**read_options), seed, Path(bundle) if bundle else None
        )
        policies = [resolve_policy(policy, Path.cwd())]
        policy_class = policies[0].load_class()
        with wrap_plugin_errors(policy):
            policy_class()
        self._stack.enter_context(start_local_ray())
        task_generators = datasets.build_task_generators(
            Path(run_directory, "bundles"), train_budget_s, seed
        )
        parameters = RunParameters(
            datasets.source,
            threshold,
            has_standby=standby,
            notes=datasets.notes,
            seed=seed,
            bundle_name=Path(bundle or "").name,
            version=VERSION,
        )
        self._testbed = self._stack.enter_context(
            start_local_testbed(task_generators, policies, parameters, Path(run_directory))
        )
        self._machine, self._rng = datasets.machine_names[0], np.random.default_rng(seed)
        run_all_washouts(self._testbed, self._rng, STEADY_STATE_TASK_COUNT)
        if (steady_state := check_steady_state(self._read_run())).verdict is not RunVerdict.PASS:
            raise InputError(
                f"the plant failed the steady-state check before any hazard: {steady_state.detail}"
            )

    def inject_hazard(
        self,
        kind: str,
        level: int | None,
        channels: list[str],
        outright: bool,
        how: str | None,
        strength: float | None,
        duration_tasks: int | None,
    ) -> None:
        if ":" not in kind and kind not in LEVELS_BY_HAZARD:
            raise InputError(format_suggestion(kind, LEVELS_BY_HAZARD))
        if level is None:
            level = LEVELS_BY_HAZARD.get(kind, (0, 1))[1]
        if not level or level not in LEVELS_BY_HAZARD.get(kind, [level]):
            raise InputError(f"{kind} has no level {level} that can be injected")
        plugin = None if kind in LEVELS_BY_HAZARD else Plugin(kind, kind, Path.cwd())
        if channels and kind not in CHANNEL_HAZARDS:
            raise InputError(f"{kind} cannot be confined to channels")
        if duration_tasks is not None and not (
            isinstance(duration_tasks, int) and duration_tasks > 0
        ):
            raise InputError(
                f"`duration_tasks` is {duration_tasks!r}: it must be a whole number above 0"
            )
        mode = _select_mode(kind, outright, how)
        if strength is not None:
            _validate_strength(kind, mode if how else None, strength)
        hazard = HazardSpec(
            kind,
            level,
            mode,
            tuple(channels),
            plugin,
            strength=strength,
            duration_tasks=duration_tasks,
        )
        machines = [self._machine]
        if kind in WHOLE_PLOT_FACTORS:
            failed_nodes = {active.node for active in self._testbed.active_hazards}
            preferred_nodes = self._testbed.config.preferred_nodes
            machines = [
                machine
                for machine in preferred_nodes
                if preferred_nodes[machine] not in failed_nodes
            ][:level]
        with contextlib.ExitStack() as stack:
            for machine in machines:
                interval = stack.enter_context(
                    inject_hazards(
                        self._testbed,
                        machine,
                        [hazard],
                        self._rng.spawn(1)[0],
                        task_machine=self._machine,
                    )
                )
                self._intervals.append(interval)
            self._hazard_stacks.append(self._stack.enter_context(stack.pop_all()))

    def clear_hazard(self) -> None:
        self._hazard_stacks.pop().close()
        if not self._hazard_stacks:
            rng = self._rng.spawn(1)[0]
            run_gray_failure_washout(self._testbed, self._intervals, rng)
            self._intervals.clear()
            self._testbed.wait_until_ready()
            run_washout(self._testbed, self._machine, rng, STEADY_STATE_TASK_COUNT)

    def run_tasks(self, tasks: int) -> SummaryDict:
        if tasks < 1:
            raise InputError(f"tasks is {tasks}: it must be at least 1")
        testbed, scenario_id, rng = (
            self._testbed,
            self._testbed.generate_id(),
            self._rng.spawn(1)[0],
        )
        active_hazards = testbed.active_hazards.copy()
        for _ in range(tasks):
            batch = testbed.sample_batch(self._machine, rng)
            context = testbed.build_task_context(self._machine)
            submit_and_wait(
                testbed, batch, replace(context, scenario_id=scenario_id, is_hazard_task=True)
            )
        for active_hazard in active_hazards:
            if ineffective_kinds := [
                injection.kind
                for injection in active_hazard.verification.result().injections
                if not injection.verified_effect
            ]:
                raise InputError(
                    f"{ineffective_kinds[0]} had no measurable effect, so the run is invalid"
                )
        testbed.ground_truth_log.record_scenario(Scenario(scenario_id, 0, 0, self._machine, {}))
        run = self._read_run()
        scenario_tasks = [task for task in run.tasks if task.context.scenario_id == scenario_id]
        analyses = (
            IncidentAnalyzer(run).analyze_interval(interval, run.evaluated_policy)
            for interval in run.get_task_intervals(scenario_tasks[0])
        )
        return score_tasks(scenario_tasks) | {
            "tasks": len(scenario_tasks),
            "lost_tasks": sum(not task.prediction for task in scenario_tasks),
            "incidents": [build_incident_row(run, analysis) for analysis in analyses],
        }

    def _read_run(self) -> RunHistory:
        self._testbed.ground_truth_log.flush()
        return RunHistory.from_directory(self._testbed.run_directory)


def _select_mode(kind: str, outright: bool, how: str | None) -> Mode | None:
    """Return the mode for the arguments of `PlantFixture.hazard`, or None for the default."""
    if how is None:
        return FAIR_MODES[kind][-1] if outright and kind in FAIR_MODES else None
    if outright:
        raise InputError(f"give either `outright` or how={how!r}, not both")
    return parse_mode(kind, how)


def _validate_strength(kind: str, mode: Mode | None, strength: float) -> None:
    if not isinstance(strength, int | float):
        raise InputError(f"`strength` is {strength!r}: it must be a number")
    name = mode if kind in WHOLE_PLOT_FACTORS else kind
    if name is None:
        raise InputError(f"the `strength` of {kind} needs `how`, which determines its unit")
    get_strength_range(name).validate_strength(name, strength)


def main() -> None:
    reply_stream = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Redirect stdout, so that library output cannot be parsed as a reply.
    with contextlib.ExitStack() as stack:
        server = FixtureServer(stack)
        for line in sys.stdin:
            method, arguments = json.loads(line)
            try:
                reply = {"value": getattr(server, method)(**arguments)}
            except (InputError, OSError, ValidationError) as error:
                reply = {"error": str(error)}
            print(json.dumps(reply), file=reply_stream, flush=True)


if __name__ == "__main__":
    main()
