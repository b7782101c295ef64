"""Runs a campaign's scenarios on a testbed, with one thread per machine."""

import contextlib
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from experiments.campaign.config import CampaignConfig
from experiments.campaign.design import WholePlot
from experiments.testbed.ground_truth import WHOLE_PLOT_FACTORS, Scenario
from experiments.testbed.hazards.inject import inject_hazards
from experiments.testbed.hazards.spec import HazardSpec
from experiments.testbed.testbed import PlantTestbed
from experiments.testbed.washout import (
    run_all_washouts,
    run_gray_failure_washout,
    run_washout,
    submit_and_wait,
)
from orchestrator.serving.plugin_loader import Plugin, wrap_plugin_errors
from pipelines.arrays import Predictor, Windows
from pipelines.bundle import Bundle
from pipelines.guard.answer import Finding
from pipelines.hazards.catalogue import LEVELS_BY_HAZARD


class DiagnoserPlugin(Protocol):
    """The interface of a user's diagnoser. `Guard` implements it too."""

    def __init__(self, bundle: Bundle) -> None: ...

    def diagnose(self, windows: Windows, pipelines: Mapping[str, Predictor]) -> Iterable[Finding]:
        """Return the hazards in `windows`. `pipelines` include the active pipeline hazards."""


class ScenarioRunner:
    def __init__(
        self,
        testbed: PlantTestbed,
        campaign: CampaignConfig,
        plugin_directory: Path,
        on_scenario_complete: Callable[[], None],
    ) -> None:
        """Load the campaign's diagnosers. `plugin_directory` is searched for user classes."""
        self._testbed, self._campaign = testbed, campaign
        self._plugin_directory, self._on_scenario_complete = plugin_directory, on_scenario_complete
        self._stop_event = threading.Event()
        self._diagnosers: dict[str, dict[str, DiagnoserPlugin]] = {}
        for name in campaign.diagnosers:
            diagnoser_class = self._create_plugin(name).load_class()
            with wrap_plugin_errors(name):
                self._diagnosers[name] = {
                    machine: diagnoser_class(generator.bundle)
                    for machine, generator in testbed.task_generators.items()
                }

    def run_whole_plot(self, whole_plot: WholePlot) -> None:
        failed_nodes = {
            self._testbed.config.preferred_nodes[machine] for machine in whole_plot.hazards
        }

        def run_machine_scenarios(machine: str) -> None:
            for scenario in whole_plot.scenarios:
                if scenario.machine == machine and not self._stop_event.is_set():
                    self._run_scenario(
                        replace(scenario, id=self._testbed.generate_id()), failed_nodes
                    )

        with contextlib.ExitStack() as stack:
            intervals = [
                stack.enter_context(
                    inject_hazards(self._testbed, machine, [hazard], self._create_rng())
                )
                for machine, hazard in whole_plot.hazards.items()
            ]
            self._run_per_machine(run_machine_scenarios)
        run_gray_failure_washout(self._testbed, intervals, self._create_rng())
        run_all_washouts(self._testbed, self._create_rng(), 2)

    def _run_per_machine(self, function: Callable[[str], None]) -> None:
        """Call `function` in one thread per machine.

        After an exception or Ctrl-C, the other threads stop when their current task ends.
        """
        with ThreadPoolExecutor(len(self._testbed.task_generators)) as pool:
            try:
                futures = [
                    pool.submit(function, machine) for machine in self._testbed.task_generators
                ]
                for future in wait(futures, return_when="FIRST_EXCEPTION").done:
                    future.result()
            except BaseException:
                self._stop_event.set()
                raise

    def _run_scenario(self, scenario: Scenario, failed_nodes: set[str]) -> None:
        """Submit one clean task, the hazard tasks, then the remaining clean tasks.

        The first clean task is omitted unless `tasks_per_scenario` leaves at least two clean ones.
        """
        testbed, campaign, machine = self._testbed, self._campaign, scenario.machine
        hazards_by_duration: defaultdict[int, list[HazardSpec]] = defaultdict(list)
        for hazard in self._build_hazards(scenario):
            hazards_by_duration[hazard.duration_tasks or campaign.hazard_task_count].append(hazard)
        hazard_count = max(hazards_by_duration, default=campaign.hazard_task_count)
        clean_count = campaign.tasks_per_scenario - campaign.hazard_task_count
        warmup_count = int(clean_count > 1)
        hazard_rng, washout_rng, *task_rngs = self._create_rng(scenario).spawn(
            2 + clean_count + hazard_count
        )
        nodes = testbed.node_names
        healthy_nodes = [node for node in nodes if node not in failed_nodes]

        self._submit_tasks(scenario, task_rngs[:warmup_count], healthy_nodes, is_hazard_task=False)
        with contextlib.ExitStack() as stack:
            for hazards in hazards_by_duration.values():
                stack.enter_context(
                    inject_hazards(testbed, machine, hazards, hazard_rng, scenario.id)
                )
            self._submit_tasks(
                scenario,
                task_rngs[warmup_count : warmup_count + hazard_count],
                nodes,
                is_hazard_task=True,
            )
        self._submit_tasks(
            scenario, task_rngs[warmup_count + hazard_count :], healthy_nodes, is_hazard_task=False
        )
        wait([hazard.verification for hazard in testbed.active_hazards.copy() if hazard.node])
        if not self._stop_event.is_set():
            testbed.ground_truth_log.record_scenario(scenario)
            self._on_scenario_complete()
            run_washout(testbed, machine, washout_rng)

    def _build_hazards(self, scenario: Scenario) -> list[HazardSpec]:
        """Return the data and pipeline hazards, which by default last for `hazard_tasks`."""
        campaign = self._campaign
        has_durations = bool(scenario.levels.keys() & campaign.duration_tasks)
        default_duration = campaign.hazard_task_count if has_durations else None
        return [
            HazardSpec(
                factor,
                level,
                scenario.modes.get(factor),
                campaign.channels.get(factor, ()),
                plugin=None if factor in LEVELS_BY_HAZARD else self._create_plugin(factor),
                strength=scenario.strengths.get(factor),
                duration_tasks=campaign.duration_tasks.get(factor, default_duration),
            )
            for factor, level in scenario.levels.items()
            if level and factor not in WHOLE_PLOT_FACTORS
        ]

    def _submit_tasks(
        self,
        scenario: Scenario,
        rngs: Sequence[np.random.Generator],
        nodes: list[str],
        is_hazard_task: bool,
    ) -> None:
        testbed, machine = self._testbed, scenario.machine
        for rng in rngs:
            if self._stop_event.is_set():
                return
            batch = testbed.sample_batch(machine, rng)
            plugin_diagnoses = {}
            for name, diagnosers in self._diagnosers.items():
                with wrap_plugin_errors(name):
                    findings = diagnosers[machine].diagnose(
                        batch.windows.copy(), testbed.get_pipelines(machine)
                    )
                    plugin_diagnoses[name] = tuple(str(finding.kind) for finding in findings or ())
            node = nodes[rng.integers(len(nodes))] if self._campaign.placement == "random" else ""
            context = replace(
                testbed.build_task_context(machine, node),
                scenario_id=scenario.id,
                is_hazard_task=is_hazard_task,
                plugin_diagnoses=plugin_diagnoses,
            )
            submit_and_wait(testbed, batch, context)

    def _create_plugin(self, name: str) -> Plugin:
        return Plugin(name, name, self._plugin_directory)

    def _create_rng(self, scenario: Scenario | None = None) -> np.random.Generator:
        """Seed by `scenario.design_index`, so that draws depend on neither timing nor resuming.

        A machine gets the same draws at every strength of a sweep, so that only that differs.
        """
        if scenario and scenario.sweep:
            key = f"{scenario.sweep}/{scenario.machine}/{scenario.whole_plot_index}"
            return np.random.default_rng([self._campaign.seed, 0, zlib.crc32(key.encode())])
        return np.random.default_rng(
            [self._campaign.seed, scenario.design_index + 2 if scenario else 1]
        )
