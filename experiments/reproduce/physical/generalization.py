"""Tests whether the defence generalizes beyond its training data, which the paper does not."""

from dataclasses import replace

import numpy as np

from experiments.reproduce.experiment_report import Measurement
from experiments.reproduce.physical import paper_results
from experiments.reproduce.physical.metrics import TamperingPredictions, slugify_name
from experiments.reproduce.physical.tables import pool_predictions
from experiments.reproduce.physical.trials import (
    FOLDS,
    PLACEBOS,
    TAMPERING_SIZES_SD,
    UNDEFENDED,
    BackboneResult,
    BackboneResults,
    BackboneTrial,
)
from pipelines.hazards.tampering import INTERVENTIONS
from pipelines.reporting.document import Cell, Section, Table

_PROTOCOL_LABELS = {
    "undefended": UNDEFENDED,
    "shuffled": "Shuffled windows",
    "placebo-shuffled": "Placebo, shuffled",
    "strict-placebo-shuffled": "Strict placebo, shuffled",
    "held-out": "Held-out recordings",
    "placebo-held-out": "Placebo, held out",
    "strict-placebo-held-out": "Strict placebo, held out",
    "unseen": "Unseen interventions",
}


def collect_protocol_predictions(results: BackboneResults) -> dict[str, TamperingPredictions]:
    """Return the selected backbone and head's skab predictions, by `_PROTOCOL_LABELS` key."""
    predictions = {}
    for prefix, placebo in (("", ""), *((f"{name}-", name) for name in PLACEBOS)):
        for split, folds in (("shuffled", [None]), ("held-out", FOLDS)):
            fold_results = [
                results[BackboneTrial("skab", fold=fold, placebo=placebo)] for fold in folds
            ]
            predictions[prefix + split] = pool_predictions(
                fold_results, paper_results.SELECTED_HEAD
            )
    held_out = _get_held_out_results(results)
    predictions["undefended"] = pool_predictions(held_out, UNDEFENDED)
    unseen_pairs = [
        (fold.y[mask], predicted[mask])
        for fold in held_out
        for attack, predicted in fold.unseen_attack_predictions.items()
        for mask in [(fold.y == attack) | (fold.y < fold.original_class_count)]
    ]
    y, predicted = map(np.concatenate, zip(*unseen_pairs, strict=True))
    return predictions | {"unseen": replace(predictions["held-out"], y=y, predicted=predicted)}


def build_summary(results: BackboneResults) -> str:
    formatted = {
        name: f"{predictions.mcii:.1%} ({predictions.false_alarm_rate:.1%} false alarms)"
        for name, predictions in collect_protocol_predictions(results).items()
    }
    return (
        "On skab's real interventions, the paper's defence has a Mean Confusion Impact Index "
        f"(MCII, lower is better) of {formatted['shuffled']} on shuffled windows, where a "
        f"placebo has {formatted['placebo-shuffled']}. It has {formatted['held-out']} "
        f"on held-out recordings, and {formatted['unseen']} on interventions that were "
        "excluded from training. The paper reports 0.14%."
    )


def build_pump_section(results: BackboneResults) -> tuple[list[Measurement], Section]:
    """Return the result rows and the section that compare the evaluation protocols on skab."""
    predictions_by_protocol, rows = collect_protocol_predictions(results), []
    references = {
        "undefended": paper_results.BACKBONE_SCORES[paper_results.SELECTED_BACKBONE]["mcii"] / 100,
        "shuffled": paper_results.HEAD_SCORES[paper_results.SELECTED_HEAD]["mcii"] / 100,
    }
    table_rows: list[list[Cell]] = []
    for key, label in _PROTOCOL_LABELS.items():
        predictions = predictions_by_protocol[key]
        rows.append(Measurement(f"mcii/skab/{key}", predictions.mcii, references.get(key)))
        rows.append(Measurement(f"false_marks/skab/{key}", predictions.false_alarm_rate))
        table_rows.append(
            [
                label,
                *100
                * np.array([predictions.mcii, predictions.false_alarm_rate, *predictions.impacts]),
            ]
        )
    attacks = predictions.class_names[predictions.original_class_count :]
    adaptive_rows, adaptive_table = _evaluate_adaptive_pump_attack(_get_held_out_results(results))
    introduction = (
        "Healthy operation and the two closed valves are the original classes, and the five "
        "other interventions are the attacks. MCII is the mean, over attacks, of the largest "
        "fraction predicted as one original class, healthy included. A false alarm is an "
        "original class predicted as an attack. The placebo removes each intervention and "
        "assigns its label to the undisturbed rows of the same recording, so only the time of "
        "recording distinguishes the classes. The strict placebo labels only the minutes before "
        "the intervention, and leaves the rest healthy. If a placebo scores well, the score "
        "measures memorization. Hot water has one recording, so it cannot be in both the "
        "training set and the held-out set."
    )
    caption = (
        f"skab, in per cent: {paper_results.SELECTED_BACKBONE} with a "
        f"{paper_results.SELECTED_HEAD.lower()}. The last columns are each attack's term of the "
        "MCII."
    )
    table = Table(
        caption, ["Scored on", "MCII", "False alarms", *attacks], table_rows, 1, headline=True
    )
    return rows + adaptive_rows, Section(
        "Real interventions on the pump", [introduction, table, adaptive_table]
    )


def _evaluate_adaptive_pump_attack(folds: list[BackboneResult]) -> tuple[list[Measurement], Table]:
    """Return each head's miss rate on the held-out recording that it detects least often.

    An attacker cannot tune a recorded intervention, but can choose among the recordings.
    """
    rows = []
    table_rows: list[list[Cell]] = []
    for head in list(folds[0].predictions)[1:]:
        miss_rates = [
            float(
                np.mean(
                    fold.predictions[head][is_attack & (fold.group == group)]
                    < fold.original_class_count
                )
            )
            for fold in folds
            for is_attack in [
                (fold.y >= fold.original_class_count) & np.isin(fold.y, fold.training_labels)
            ]
            for group in np.unique(fold.group[is_attack])
        ]
        rows.append(Measurement(f"unmarked_knowing/skab/{slugify_name(head)}", max(miss_rates)))
        table_rows.append([head, 100 * float(np.mean(miss_rates)), 100 * max(miss_rates)])
    caption = (
        "Attacked windows that are not flagged in held-out recordings, in per cent. An adaptive "
        "attacker, who knows the defence, repeats the recorded intervention that it detects "
        "least often."
    )
    return rows, Table(caption, ["Head", "Mean recording", "Adaptive attacker"], table_rows, 1)


def evaluate_adaptive_bearing_attack(result: BackboneResult) -> tuple[list[Measurement], Table]:
    """Return each head's silent error rate under its most effective intervention and size."""
    rows = []
    table_rows: list[list[Cell]] = []
    for name, error_rates in result.silent_error_rates.items():
        intervention_index, size = np.unravel_index(error_rates.argmax(), error_rates.shape)
        rows.append(
            Measurement(
                f"wrong_unmarked_knowing/cwru/{slugify_name(name)}", float(error_rates.max())
            )
        )
        intervention = INTERVENTIONS[intervention_index].replace("_", " ")
        table_rows.append(
            [name, *100 * error_rates.max(0), f"{intervention}, {TAMPERING_SIZES_SD[size]:g} SD"]
        )
    caption = (
        "An adaptive attacker chooses the intervention and its size, and also tampers with "
        "faulty machines. Wrong, unflagged predictions in per cent, for the strongest "
        "intervention at each size."
    )
    return rows, Table(
        caption, ["Head", *(f"{size:g} SD" for size in TAMPERING_SIZES_SD), "Best"], table_rows, 1
    )


def _get_held_out_results(results: BackboneResults) -> list[BackboneResult]:
    return [results[BackboneTrial("skab", fold=fold)] for fold in FOLDS]
