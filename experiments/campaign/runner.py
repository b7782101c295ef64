"""Runs or resumes a campaign, and records its history in the output directory."""

import contextlib
import fcntl
import itertools
import json
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from rich.console import Console

from experiments.campaign.config import CampaignConfig
from experiments.campaign.design import WholePlot, build_schedule
from experiments.campaign.plan import CampaignPlan
from experiments.campaign.real_plant import RealPlant
from experiments.campaign.scenario_runner import ScenarioRunner
from experiments.campaign.scoring.run_evaluation import RunVerdict, check_steady_state
from experiments.campaign.scoring.run_history import RunHistory
from experiments.testbed import ground_truth
from experiments.testbed.datasets import MachineDatasets
from experiments.testbed.local_testbed import start_local_testbed
from experiments.testbed.testbed import PlantTestbed
from experiments.testbed.washout import STEADY_STATE_TASK_COUNT, run_all_washouts
from fognode.bundle_cache import compute_archive_digest, pack_bundle
from fognode.wire.version import VERSION
from orchestrator.history.database import open_directory_history
from orchestrator.mitigation.policy_registry import resolve_policy
from orchestrator.serving.ray_runtime import start_local_ray
from pipelines.data.name_matching import require_name_index
from pipelines.errors import InputError, Setting
from pipelines.reporting.progress import show_progress_bar

CAMPAIGN_FILE_NAME = "campaign.json"


def run_campaign(
    campaign: CampaignConfig,
    base_directory: Path,
    output_directory: Path,
    console: Console,
    *,
    resume: bool = False,
) -> None:
    """Run `campaign`, whose paths are relative to `base_directory`, into `output_directory`."""
    base_directory, output_directory = base_directory.resolve(), output_directory.resolve()
    with contextlib.ExitStack() as stack:
        real_plant, testbed_data, machines = _open_plant(campaign, base_directory, stack)
        whole_plots = build_schedule(campaign, machines)
        scenario_count = sum(len(plot.scenarios) for plot in whole_plots)
        completed_indices = _prepare_output_directory(
            output_directory, _build_resume_record(campaign, testbed_data), resume
        )
        parameters = ground_truth.RunParameters(
            testbed_data[0].source,
            campaign.threshold,
            campaign.delta_s,
            campaign.standby,
            campaign.gates,
            campaign.design,
            scenario_count,
            tuple(dict.fromkeys(note for data in testbed_data for note in data.notes)),
            campaign.seed,
            Path(campaign.bundle or "").name,
            VERSION,
        )
        for note in parameters.notes:
            console.print(note, markup=False)
        message = (
            f"{scenario_count:,} scenarios of {campaign.tasks_per_scenario} tasks "
            f"on {parameters.data_name}"
        )
        if completed_indices:
            message += f"; {len(completed_indices):,} are done already"
        console.print(message, markup=False)
        stack.enter_context(_lock_output_directory(output_directory))
        policies = [resolve_policy(name, base_directory) for name in campaign.policies]
        if real_plant:
            testbed = stack.enter_context(
                real_plant.open_testbed(policies, parameters, output_directory)
            )
        else:
            stack.enter_context(start_local_ray())
            with show_progress_bar(console) as report_progress:
                task_generators = testbed_data[0].build_task_generators(
                    output_directory / "bundles",
                    campaign.train_budget_s,
                    campaign.seed,
                    report_progress,
                )
            testbed = stack.enter_context(
                start_local_testbed(task_generators, policies, parameters, output_directory)
            )
        report_progress, completion_counter = (
            stack.enter_context(show_progress_bar(console)),
            itertools.count(1),
        )

        def on_scenario_complete() -> None:
            count = next(completion_counter)
            report_progress(
                f"Scenario {len(completed_indices) + count:,} of {scenario_count:,}",
                count / (scenario_count - len(completed_indices)),
            )

        remaining_plots = [
            replace(
                plot,
                scenarios=[
                    scenario
                    for scenario in plot.scenarios
                    if scenario.design_index not in completed_indices
                ],
            )
            for plot in whole_plots
        ]
        _execute_schedule(
            testbed,
            ScenarioRunner(testbed, campaign, base_directory, on_scenario_complete),
            remaining_plots,
            campaign.seed,
        )


def plan_campaign(campaign: CampaignConfig, base_directory: Path) -> CampaignPlan:
    """Validate the data and the bundle of `campaign`, and return its design without running it."""
    with contextlib.ExitStack() as stack:
        _, _, machines = _open_plant(campaign, base_directory.resolve(), stack)
    return CampaignPlan(campaign, build_schedule(campaign, machines))


def _open_plant(
    campaign: CampaignConfig, base_directory: Path, stack: contextlib.ExitStack
) -> tuple[RealPlant | None, list[MachineDatasets], list[str]]:
    """Return the real plant if there is one, the testbed's data, and the machines' names."""
    real_plant = None
    with contextlib.chdir(base_directory):
        if campaign.plant:
            real_plant = stack.enter_context(RealPlant.from_campaign(campaign))
            machines, testbed_data = (
                list(real_plant.machine_data),
                [*real_plant.machine_data.values()],
            )
        else:
            bundle_directory = Path(campaign.bundle) if campaign.bundle else None
            data = MachineDatasets.from_source(
                campaign.data or "", campaign.read_options, campaign.seed, bundle_directory
            )
            machines, testbed_data = data.machine_names, [data]
    for data, name in itertools.product(testbed_data, itertools.chain(*campaign.channels.values())):
        require_name_index(name, data.datasets[0].channels, "`channels`", "channel")
    return real_plant, testbed_data, machines


def _execute_schedule(
    testbed: PlantTestbed, runner: ScenarioRunner, whole_plots: Sequence[WholePlot], seed: int
) -> None:
    rng = np.random.default_rng(seed)
    run_all_washouts(testbed, rng, 0)  # Clears the mitigations that a resumed run starts with.
    run_all_washouts(testbed, rng, STEADY_STATE_TASK_COUNT)
    testbed.flush_history()
    steady_state = check_steady_state(RunHistory.from_directory(testbed.run_directory))
    if steady_state.verdict is RunVerdict.PASS:
        for plot in whole_plots:
            if plot.scenarios:
                runner.run_whole_plot(plot)


def _build_resume_record(
    campaign: CampaignConfig, testbed_data: Sequence[MachineDatasets]
) -> dict[str, object]:
    """Return the settings and digests that must be unchanged to resume a run.

    `gates`, `threshold` and `delta_s` are excluded because they affect only the evaluation.
    """
    record = campaign.model_dump(mode="json", exclude={"gates", "threshold", "delta_s"})
    datasets = [dataset for data in testbed_data for dataset in data.datasets]
    return record | {
        "data content": [compute_archive_digest(dataset.x.tobytes()) for dataset in datasets],
        "labelling": [
            compute_archive_digest(np.array(dataset.classes)[dataset.y].tobytes())
            for dataset in datasets
            if dataset.y is not None
        ],
        "bundle content": [
            compute_archive_digest(pack_bundle(data.bundle.directory))
            for data in testbed_data
            if data.bundle
        ],
    }


def _prepare_output_directory(
    output_directory: Path, record: dict[str, object], resume: bool
) -> set[int]:
    """Create or validate `output_directory`, and return its completed scenarios' design indices."""
    record_path = output_directory / CAMPAIGN_FILE_NAME
    if not (resume and record_path.is_file()):
        if output_directory.exists() and (
            not output_directory.is_dir() or any(output_directory.iterdir())
        ):
            hint = t"add {Setting('resume')} to continue, or " if record_path.is_file() else t""
            raise InputError(
                t"{output_directory} is in use: {hint}"
                t"set {Setting('out')} to a new or empty directory"
            )
        output_directory.mkdir(parents=True, exist_ok=True)
        record_path.write_text(json.dumps(record, indent=2))
        return set()
    # A key that an earlier version did not store had its default value.
    defaults = CampaignConfig.model_construct().model_dump(mode="json")
    stored_record = defaults | json.loads(record_path.read_text())
    if changed_keys := [key for key, value in record.items() if stored_record.get(key) != value]:
        raise InputError(
            f"{output_directory} was run with another {', '.join(changed_keys)}: "
            "revert the change, or use a new output directory"
        )
    with open_directory_history(output_directory, create=True) as database:
        return {
            scenario.design_index for scenario in ground_truth.read_scenarios(database).values()
        }


@contextlib.contextmanager
def _lock_output_directory(output_directory: Path) -> Generator[None]:
    with (output_directory / CAMPAIGN_FILE_NAME).open() as record_file:
        try:
            fcntl.flock(record_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(
                f"a campaign is still running in {output_directory}: wait for it to finish"
            ) from error
        yield
