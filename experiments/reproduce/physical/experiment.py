"""Entry point of the physical attack reproduction: runs the trials and assembles the report."""

from functools import partial

import numpy as np

from experiments.reproduce.experiment_report import ExperimentReport, Measurement, RunOptions
from experiments.reproduce.physical import (
    datasets,
    figures,
    generalization,
    sensor_tilt,
    tables,
    tilt_report,
)
from experiments.reproduce.physical.models import BACKBONE_BUILDERS, MAX_SVM_WINDOWS, BackboneBudget
from experiments.reproduce.physical.trials import (
    FOLDS,
    PLACEBOS,
    BackboneResults,
    BackboneTrial,
    run_trial,
)
from experiments.reproduce.physical.vibration_features import FRAMES_PER_WINDOW
from experiments.reproduce.runner import TrialRunner, start_trial_runner
from pipelines.data.public.catalogue import PUBLIC_DATASETS
from pipelines.reporting.document import Section
from pipelines.reporting.plots import render_plot

FULL_BUDGET = BackboneBudget(
    training_steps=800, tree_count=200, tilts_per_window=8, attack_axis_count=14, bearing_stride=1
)
QUICK_BUDGET = BackboneBudget(
    training_steps=300, tree_count=120, tilts_per_window=6, attack_axis_count=5, bearing_stride=3
)


def reproduce_paper(options: RunOptions) -> ExperimentReport:
    """Load the data sets, run the paper's experiments on Ray and return the report."""
    stand_ins = datasets.load_datasets()
    with start_trial_runner(options.report_progress) as runner:
        return run_experiments(
            stand_ins, QUICK_BUDGET if options.quick else FULL_BUDGET, options, runner
        )


def run_experiments(
    stand_ins: datasets.StandInDatasets,
    budget: BackboneBudget,
    options: RunOptions,
    runner: TrialRunner,
) -> ExperimentReport:
    """Run the tilt, pump and bearing trials within `budget`, and return the report."""
    trials = [BackboneTrial("skab", name, fold) for name in BACKBONE_BUILDERS for fold in FOLDS]
    trials += [BackboneTrial("cwru", name) for name in BACKBONE_BUILDERS]
    trials += [BackboneTrial("skab", placebo=placebo) for placebo in ("", *PLACEBOS)]
    trials += [
        BackboneTrial("skab", fold=fold, placebo=placebo) for placebo in PLACEBOS for fold in FOLDS
    ]
    pending_tilt_results = runner.submit_trials(
        "Tilted fan sensor",
        partial(sensor_tilt.run_tilt_trial, stand_ins.fan, budget, options.seed),
        sensor_tilt.VARIANTS,
    )
    pending_results = runner.submit_trials(
        "Backbones and heads", partial(run_trial, stand_ins, budget, options.seed), trials
    )
    tilt_results, results = dict(pending_tilt_results), dict(pending_results)

    pump_rows, pump_parts = tables.build_paper_tables(
        "skab",
        {
            name: [results[BackboneTrial("skab", name, fold)] for fold in FOLDS]
            for name in BACKBONE_BUILDERS
        },
    )
    outputs = [
        tilt_report.build_section(tilt_results),
        generalization.build_pump_section(results),
        (pump_rows, Section("The paper's tables on the pump's held-out recordings", pump_parts)),
        _build_bearing_section(stand_ins, results, options.seed),
    ]
    credits = "; ".join(
        f"{name}, by {PUBLIC_DATASETS[name].credit}" for name in ("fan-unbalance", "skab", "cwru")
    )
    summary = [
        "This reproduces “Exposing Vulnerabilities: Physical Adversarial Attacks on AI-Based "
        "Fault Diagnosis Models in Industrial Air-Cooling Systems” on stand-in data "
        f"({credits}). The machines differ from the paper's, so compare trends and not "
        "individual values. The defence freezes a trained network, the backbone, and fits a "
        "classifier, the head, to its features to flag tampering."
        + (" This is a quick run, with less training." if options.quick else ""),
        tilt_report.build_summary(tilt_results[sensor_tilt.FULL_VARIANT]),
        generalization.build_summary(results),
    ]
    return ExperimentReport(
        "Physical attacks: four backbones, five heads and a placebo",
        summary,
        [row for rows, _ in outputs for row in rows],
        [section for _, section in outputs],
        list_deviations(budget),
    )


def _build_bearing_section(
    stand_ins: datasets.StandInDatasets, results: BackboneResults, seed: int
) -> tuple[list[Measurement], Section]:
    """Return the result rows and the section for simulated tampering on cwru."""
    rows, parts = tables.build_paper_tables(
        "cwru", {name: [results[BackboneTrial("cwru", name)]] for name in BACKBONE_BUILDERS}
    )
    adaptive_rows, adaptive_table = generalization.evaluate_adaptive_bearing_attack(
        results[BackboneTrial("cwru")]
    )
    introduction = (
        "The paper's five interventions are simulated on cwru's healthy recordings, at "
        f"{datasets.TAMPERING_SD:g} standard deviation (SD) of the healthy signal. The "
        "first 70% of each recording is for training, and the rest for testing. Simulated "
        "tampering is more regular than real tampering, so the heads' scores are optimistic."
    )
    feature_plot = render_plot(
        f"A tenth of a second of signal, and the paper's features over {FRAMES_PER_WINDOW} "
        "frames (Figure 6).",
        partial(
            figures.draw_features,
            datasets.TamperedBearing(
                stand_ins.bearing, FRAMES_PER_WINDOW, np.random.default_rng(seed)
            ),
        ),
        5,
    )
    title = "The paper's tables on the bearing (simulated tampering)"
    return rows + adaptive_rows, Section(
        title, [introduction, feature_plot, *parts, adaptive_table]
    )


def list_deviations(budget: BackboneBudget) -> list[str]:
    """Return each difference from the paper, with the sizes of `budget`."""
    return [
        "The paper's data could not be fetched. skab has real interventions, but other ones, and "
        "its eight sensors stand in for the seven features. Tampering with the fan and the bearing "
        "is simulated. The fan has no healthy class: its classes are three layouts of weights.",
        "The paper computes features once a minute. Here a time step is a frame of "
        f"{datasets.FAN_FRAME_LENGTH} samples on the fan and {datasets.BEARING_FRAME_LENGTH} on "
        f"the bearing, and every backbone receives {FRAMES_PER_WINDOW} frames. On skab a time "
        "step is one second, and windows have the paper's 50 steps, of which the recurrent "
        "networks use the last 10.",
        "The vibration features are taken as logarithms. Speed is an input, as in the paper, but "
        "the fan and the bearing have no temperature or current.",
        "The paper's sensor has one axis and the fan's has three. So each of the fan's frames also "
        "gives its three means and the correlations between its axes.",
        "The sizes of the networks are ours, and ResNet50-1D has a sixteenth of the usual width. "
        "Each has a shortcut that carries the means of its inputs to its last layer.",
        f"Backbones train on {budget.training_steps} batches of 64, with a learning rate that "
        "peaks at 0.01. The paper's train for 100 epochs at 0.0001.",
        "The backbone under the heads is the paper's choice, ResNet50-1D, whatever its MCII here.",
        f"The paper gives no settings for its heads. Here ensembles have {budget.tree_count} "
        f"trees or rounds, and the SVM learns from at most {MAX_SVM_WINDOWS:,} windows.",
        "The paper's heads predict their most probable class, as ours do on skab and the "
        "bearing. The threshold on the fan is an addition, as are the adaptive attackers and the "
        "placebo.",
        "The paper does not say how it split its windows. Here they are split by time or by "
        "recording, except in rows named shuffled, whose windows start one second apart.",
        "A batch is a tenth of an attack's test windows, not 512 of them.",
        "Every result is from one seed.",
    ]
