"""Runs the paper's own experiments on one data set, with its split and its attack."""

from dataclasses import dataclass

import numpy as np

from experiments.reproduce.experiment_report import Measurement
from experiments.reproduce.ova import (
    decision_boundaries,
    networks,
    projections,
    success_rates,
    vulnerability_maps,
)
from experiments.reproduce.ova.baselines import KnnClassifier, SvmClassifier
from experiments.reproduce.ova.datasets import TabularSplit
from experiments.reproduce.ova.trials import HARDENED
from pipelines.arrays import Predictor
from pipelines.reporting.document import Plot, Table

CLASSIFIERS_TITLE = "Three classifiers"
GRADIENT_ATTACKS_TITLE = "Comparison with FGSM and PGD"
SEARCH_ORDER_TITLE = "Search order"
VARIABLES_TITLE = "Variables and faults"
CLASS_PAIRS_TITLE = "Pairs of faults"
BOUNDARIES_TITLE = "Decision boundaries"
ADVERSARIAL_TRAINING_TITLE = "The paper's defence"


@dataclass(frozen=True)
class OneVariableAnalysis:
    """The result rows and the report content for one data set."""

    rows: list[Measurement]
    parts_by_section: dict[str, list[str | Table | Plot]]
    """By section title."""


def analyze_dataset(quick: bool, seed: int, split: TabularSplit) -> OneVariableAnalysis:
    """Train the classifiers on `split` and run each experiment. `quick` attacks fewer rows."""
    max_baseline_rows, max_rows = (50, 400) if quick else (250, 1500)
    dnn = networks.train_mlp(split, seed)
    models: dict[str, Predictor] = {
        success_rates.DNN: dnn,
        "SVM": SvmClassifier(split),
        "kNN": KnnClassifier(split),
    }
    order = np.random.default_rng(seed).permutation(len(split.variables))
    projections_2d = [
        projections.Projection2d.fit_pca(split.train_x),
        projections.Projection2d.fit_autoencoder(split.train_x, seed),
    ]
    vulnerability_map = vulnerability_maps.VulnerabilityMap.from_network(split, dnn, max_rows, seed)
    trained_networks = {
        "plain": dnn,
        "FGSM": networks.train_with_fgsm(split, seed),
        "top-K": networks.train_with_top_k(split, seed),
        HARDENED: networks.train_hardened_mlp(split, seed),
    }

    classifier_rows, classifier_parts = success_rates.compare_classifiers(
        split, models, max_baseline_rows, order, seed
    )
    gradient_rows, gradient_plot = success_rates.compare_gradient_attacks(
        split, dnn, max_rows, order, seed
    )
    order_rows, order_parts = projections.compare_search_orders(
        split, projections_2d, vulnerability_map.x, vulnerability_map.perturbations, seed
    )
    variable_rows, variable_paragraph, variable_plots = vulnerability_maps.analyze_variables(
        vulnerability_map, dnn
    )
    pair_paragraph, pair_plots = vulnerability_maps.analyze_class_pairs(vulnerability_map, dnn)
    training_rows, training_plot = success_rates.compare_training_methods(
        split, trained_networks, max_rows, order, seed
    )
    parts: dict[str, list[str | Table | Plot]] = {
        CLASSIFIERS_TITLE: [*classifier_parts],
        GRADIENT_ATTACKS_TITLE: [gradient_plot],
        SEARCH_ORDER_TITLE: [*order_parts],
        VARIABLES_TITLE: [variable_paragraph, *variable_plots],
        CLASS_PAIRS_TITLE: [pair_paragraph, *pair_plots],
        ADVERSARIAL_TRAINING_TITLE: [training_plot],
    }
    if split.name == "tep":  # The paper has these plots only for tep.
        parts[CLASSIFIERS_TITLE].append(
            projections.plot_attack_examples(split, projections_2d, models, seed)
        )
        parts[BOUNDARIES_TITLE] = [
            *decision_boundaries.plot_decision_boundaries(vulnerability_map, dnn)
        ]
    rows = [*classifier_rows, *gradient_rows, *order_rows, *variable_rows, *training_rows]
    return OneVariableAnalysis(rows, parts)
