"""Reproduces FAIR's case study (Tables 3 and 4, Figures 4 and 5) on a running Fogward deployment.

`_DEVIATIONS` lists each difference from the paper.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from rich.console import Console

from experiments.campaign.config import CampaignConfig
from experiments.campaign.runner import run_campaign
from experiments.campaign.scoring.incident_analysis import IncidentAnalysis
from experiments.campaign.scoring.run_evaluation import RunEvaluation
from experiments.campaign.scoring.run_history import RunHistory
from experiments.evaluation.diagnosers.cross_validation import (
    MODEL_NAMES,
    DiagnoserCandidate,
    InputSet,
    build_comparison_tables,
    cross_validate_diagnosers,
)
from experiments.evaluation.diagnosers.dataset import DiagnoserPredictions, RunDataset
from experiments.evaluation.diagnosers.scores import FACTOR_NAMES, DiagnoserScore, score_predictions
from experiments.reproduce.experiment_report import ExperimentReport, Measurement, RunOptions
from experiments.reproduce.runner import start_trial_runner
from orchestrator.core.shadow_names import format_shadow_name
from pipelines.guard.diagnoser import CAUSES
from pipelines.hazards.catalogue import LEVELS_BY_HAZARD
from pipelines.kinds import FAIR_KINDS, Kind
from pipelines.reporting.document import Cell, Plot, Section, Table
from pipelines.reporting.plots import PRIMARY_COLOR, REFERENCE_COLOR, render_plot
from pipelines.training.guard import MMSLA_TRAINING_STEPS

FAIR_FACTORS = {kind.value: LEVELS_BY_HAZARD[kind] for kind in FAIR_KINDS}
_FACTORIAL_CAMPAIGN = {
    "factors": FAIR_FACTORS,
    "policies": ["observe"],
    "placement": "random",
    "tasks_per_scenario": 5,
}
"""Table 2's full factorial: five tasks per scenario, on random nodes, with no mitigation."""
_QUICK_FACTORIAL_CAMPAIGN = {
    **_FACTORIAL_CAMPAIGN,
    "design": "fractional",
    "scenarios": 162,
    "train_budget_s": 1,
}
_INCIDENT_CAMPAIGN = {
    "factors": {Kind.SENSOR_FAILURE: [0, 2], Kind.SINGULAR_PIPELINE: [0, 2]},
    "policies": ["none", "fair"],
    "train_budget_s": 1,
    "tasks_per_scenario": 12,
    "hazard_tasks": 6,
    "replicates": 5,
}
"""The hazards of Figures 4 and 5, in long scenarios, under the paper's policy."""
_TABLE_3_F1 = {
    "MMSLA": (0.90, 0.70, 0.89, 0.94, 0.95),
    "MSLA": (0.86, 0.61, 0.89, 0.71, 0.76),
    "XGBoost": (0.79, 0.68, 0.78, 0.94, 0.89),
    "Random forest": (0.62, 0.56, 0.70, 0.95, 0.95),
}
_TABLE_4_F1 = {"XGBoost": (0.90, 0.89), "Random forest": (0.92, 0.91)}
_BEST_PAPER_F1 = dict(zip(FACTOR_NAMES, (0.90, 0.70, 0.89, 0.95, 0.95, 0.92, 0.91), strict=True))
_PAPER_INCIDENTS = {
    Kind.SENSOR_FAILURE: ("Figure 4", "data", {"fd": 664.58, "pr": 0.598, "rr": 0.822}),
    Kind.SINGULAR_PIPELINE: ("Figure 5", "pipelines", {"fd": 711.39, "pr": 0.759, "rr": 0.897}),
}
_DEVIATIONS = (
    "The paper's aerosol jet data could not be fetched. ajp is simulated from its description, "
    "and hydraulic is data from a real test rig, partitioned among five machines.",
    "The paper gives no strengths for noise and shift, so Fogward's are used.",
    "A task takes milliseconds, and the paper's took minutes. A runtime trace therefore covers "
    "the node's last four seconds, which say little about one task, and durations are not "
    "comparable.",
    "The agents are processes on one host, so they share its network counters.",
    "A whole plot is a group of scenarios that share one setting of the node and link hazards. "
    "Cross-validation keeps each whole plot in one fold. The paper does not describe its split.",
    "As in the paper, Table 4 is scored on the tasks that a failed node or link (factors Y6 and "
    "Y7) affected. The full tables score Y6 and Y7 on all tasks.",
    "'MMSLA, live' is the diagnoser that each bundle was calibrated with before the run. It "
    "diagnoses the data and pipeline hazards (Y1 to Y5). The factorial's node and link failures "
    "stop the node's trace, so the orchestrator detects them by pings.",
    "Predictions are scored against the machine's own labels, which another machine's data "
    "cannot predict. In Figure 4, the curve therefore stays low until the hazard ends, so RR "
    "is undefined.",
    "A curve shows the pipelines' ensemble prediction. The paper's shows the best of three "
    "pipelines, which requires the labels.",
)


def reproduce_paper(options: RunOptions) -> ExperimentReport:
    """Run the factorial and incident campaigns, and return the report.

    Each campaign's files go in a subdirectory of the output directory in `options`.
    """
    dataset_names = ("ajp",) if options.quick else ("ajp", "hydraulic")
    sections, rows, summary = [], [], []
    for dataset_name in dataset_names:
        options.report_progress(f"Running the factorial on {dataset_name}")
        _run_campaign(
            dataset_name,
            options.output_directory / dataset_name,
            options.seed,
            _QUICK_FACTORIAL_CAMPAIGN if options.quick else _FACTORIAL_CAMPAIGN,
        )
        section, section_rows, paragraph = evaluate_diagnosers(
            dataset_name, options.output_directory / dataset_name, options
        )
        sections.append(section)
        rows += section_rows
        summary.append(paragraph)
    options.report_progress("Running the incidents of Figures 4 and 5")
    _run_campaign("ajp", options.output_directory / "incidents", options.seed, _INCIDENT_CAMPAIGN)
    section, section_rows = build_resilience_section(options.output_directory / "incidents")
    title = "FAIR: resilience of AI in a manufacturing industrial internet"
    return ExperimentReport(title, summary, rows + section_rows, [*sections, section], _DEVIATIONS)


def _run_campaign(
    dataset_name: str, run_directory: Path, seed: int, settings: Mapping[str, object]
) -> None:
    """Run the campaign with `settings`, or resume it if `run_directory` already holds it."""
    campaign = CampaignConfig.model_validate({"data": dataset_name, "seed": seed, **settings})
    console = Console(stderr=True, highlight=False)
    run_campaign(campaign, Path.cwd(), run_directory, console, resume=True)


def evaluate_diagnosers(
    dataset_name: str, run_directory: Path, options: RunOptions
) -> tuple[Section, list[Measurement], str]:
    """Cross-validate each diagnoser on the campaign in `run_directory`.

    Returns the section for Tables 3 and 4, its result rows and a summary paragraph.
    """
    dataset = RunDataset.from_directory(run_directory)
    display_name = "ajp (simulated)" if dataset_name == "ajp" else dataset_name
    folds = [test_indices for _, test_indices in dataset.split_folds()]
    with start_trial_runner(options.report_progress) as runner:
        steps = MMSLA_TRAINING_STEPS // 3 if options.quick else MMSLA_TRAINING_STEPS
        predictions_by_candidate = cross_validate_diagnosers(
            dataset, options.seed, steps, runner.map_function, options.report_progress
        )
    scores = {
        candidate: score_predictions(predictions, dataset.samples, folds)
        for candidate, predictions in predictions_by_candidate.items()
    }
    paper_input_scores = {
        model: scores[DiagnoserCandidate(model, InputSet.PAPER)] for model in MODEL_NAMES
    }
    affected_scores = {
        model: _score_affected_tasks(
            predictions_by_candidate[DiagnoserCandidate(model, InputSet.PAPER)], dataset
        )
        for model in _TABLE_4_F1
    }
    data_factors, node_factors = FACTOR_NAMES[: len(CAUSES)], FACTOR_NAMES[len(CAUSES) :]
    parts = [
        _build_comparison_table(
            f"Table 3 on {display_name}: F1 from the paper's inputs",
            data_factors,
            _TABLE_3_F1,
            paper_input_scores,
        ),
        _build_comparison_table(
            f"Table 4 on {display_name}: F1 on tasks affected by Y6 or Y7",
            node_factors,
            _TABLE_4_F1,
            affected_scores,
        ),
        *build_comparison_tables(display_name, scores)[1:],
    ]
    rows = [
        *_build_result_rows(
            f"{dataset_name}, table 3", data_factors, _TABLE_3_F1, paper_input_scores
        ),
        *_build_result_rows(f"{dataset_name}, table 4", node_factors, _TABLE_4_F1, affected_scores),
    ]
    for (model, inputs), candidate_score in scores.items():
        if inputs is not InputSet.PAPER:
            metrics = candidate_score.f1 | {
                "level": candidate_score.level_right,
                "channels": candidate_score.channels_exact,
            }
            prefix = f"{dataset_name}, {model}, {inputs}"
            rows += [
                Measurement(f"{prefix}, {metric}", value, _BEST_PAPER_F1.get(metric))
                for metric, value in metrics.items()
                if value is not None
            ]
    f1 = scores[DiagnoserCandidate("MMSLA", InputSet.UNLABELLED)].f1
    paragraph = (
        f"On {display_name}, over {len(dataset.samples):,} tasks and without labels, "
        "the MMSLA diagnoser's F1 for each hazard factor is "
        f"{', '.join(f'{factor} {value:.2f}' for factor, value in f1.items())}. "
        f"For {sum(round(value, 2) >= _BEST_PAPER_F1[factor] for factor, value in f1.items())} "
        f"of {len(f1)} factors, that matches or exceeds the paper's best model, which "
        "had its own data and labels."
    )
    return Section(f"Diagnosis on {display_name}", parts), rows, paragraph


def _score_affected_tasks(predictions: DiagnoserPredictions, dataset: RunDataset) -> DiagnoserScore:
    """Return the score over only those tasks that a node or link hazard (Y6, Y7) affected."""
    is_affected = np.any(dataset.samples.levels[:, len(CAUSES) :] > 0, axis=1)
    return score_predictions(
        predictions,
        dataset.samples,
        [indices[is_affected[indices]] for _, indices in dataset.split_folds()],
    )


def _build_comparison_table(
    caption: str,
    factors: tuple[str, ...],
    paper_scores: Mapping[str, tuple[float, ...]],
    scores: Mapping[str, DiagnoserScore],
) -> Table:
    """Return a table with two rows per model: the paper's F1 for each factor, then ours."""
    table_rows: list[list[Cell]] = []
    for model, paper_f1 in paper_scores.items():
        f1, sd = scores[model].f1, scores[model].f1_sd
        table_rows.append([model, "paper", *(f"{value:.2f}" for value in paper_f1)])
        table_rows.append(
            [
                "",
                "ours",
                *(
                    f"{f1[factor]:.2f}±{sd[factor]:.2f}" if factor in f1 else None
                    for factor in factors
                ),
            ]
        )
    return Table(
        f"{caption} (± SD between folds)", ["Model", "", *factors], table_rows, headline=True
    )


def _build_result_rows(
    prefix: str,
    factors: tuple[str, ...],
    paper_scores: Mapping[str, tuple[float, ...]],
    scores: Mapping[str, DiagnoserScore],
) -> list[Measurement]:
    return [
        Measurement(f"{prefix}, {model}, {factor}", scores[model].f1[factor], reference)
        for model, paper_f1 in paper_scores.items()
        for factor, reference in zip(factors, paper_f1, strict=True)
        if factor in scores[model].f1
    ]


def build_resilience_section(run_directory: Path) -> tuple[Section, list[Measurement]]:
    """Return the section and the result rows for Figures 4 and 5.

    Each figure shows the dip with the median performance retention (PR) for its
    hazard, or the middle incident if there is no dip.
    """
    run = RunHistory.from_directory(run_directory)
    incidents, rows = RunEvaluation(run).incident_analyses["fair"], []
    parts: list[str | Table | Plot] = []
    for kind, (figure_name, substituted, paper_metrics) in _PAPER_INCIDENTS.items():
        matching = [incident for incident in incidents if set(incident.interval.kinds) == {kind}]
        dips = [
            (candidate.resilience.pr, candidate)
            for candidate in matching
            if candidate.resilience and candidate.resilience.pr is not None
        ]
        caption = (
            f"{figure_name}: {kind} on ajp (simulated), mitigated with the most "
            f"similar machine's {substituted}. Of {len(matching)} incidents, "
            f"{len(dips)} fell below the performance threshold P_S, and "
            f"{sum(each.recovery_status == 'recovered' for _, each in dips)} "
            "of them recovered while the hazard was active."
        )
        if not matching:
            continue
        ranked = [incident for _, incident in sorted(dips, key=lambda pair: pair[0])] or matching
        incident = ranked[len(ranked) // 2]
        parts.append(_plot_incident(caption, run, incident))
        metrics = {name: getattr(incident.resilience, name, None) for name in paper_metrics}
        table_rows: list[list[Cell]] = [
            ["paper", *paper_metrics.values()],
            ["ours", *metrics.values()],
        ]
        parts.append(
            Table(
                f"{figure_name}'s incident",
                [
                    "",
                    "Failure duration, FD (s)",
                    "Performance retention, PR",
                    "Restoration rate, RR",
                ],
                table_rows,
                3,
            )
        )
        rows += [
            Measurement(
                f"{figure_name.lower()}, {name}",
                value,
                paper_metrics[name],
                "s" if name == "fd" else "fraction",
            )
            for name, value in metrics.items()
            if value is not None
        ]
    return Section("Resilience under the paper's mitigation", parts), rows


def _plot_incident(caption: str, run: RunHistory, incident: IncidentAnalysis) -> Plot:
    """Return a plot of macro-F1 around `incident`, without mitigation and with FAIR's."""
    interval = incident.interval
    start, duration_s = interval.started_at, interval.ended_at - interval.started_at

    def draw_figure(figure: Figure) -> None:
        axes = figure.subplots()
        axes.axvspan(0, duration_s, color="#f3e3df", label="hazard")
        for policy, color in (("none", REFERENCE_COLOR), ("fair", PRIMARY_COLOR)):
            curve = run.curves[format_shadow_name(interval.machine, policy)]
            segment = curve.slice_interval(
                start - duration_s / 2, interval.ended_at + duration_s / 2
            )
            times = np.append(segment.times, segment.end) - start
            axes.stairs(
                segment.values, times, baseline=None, color=color, lw=1.6, label=f"policy {policy}"
            )
        axes.axhline(
            run.parameters.threshold, color="black", ls="--", lw=0.7, label="threshold P_S"
        )
        for position, name in enumerate(("t1", "t2", "t3"), 1):
            if (timestamp := getattr(incident.resilience, name, None)) is not None:
                axes.axvline(timestamp - start, color="black", lw=0.5)
                axes.annotate(f" {name}", (timestamp - start, 0.07 * position))
        axes.set(xlabel="seconds from the hazard's start", ylabel="macro-F1", ylim=(0, 1.05))
        figure.legend(loc="outside upper right", ncols=4)

    return render_plot(caption, draw_figure)
