"""The paper's Tables 2 to 4, and results under other interpretations of its setup.

Each `build_*_section` function returns its result rows and its report section.
"""

from dataclasses import dataclass

from experiments.reproduce.experiment_report import Measurement
from experiments.reproduce.jpgd import paper_results
from experiments.reproduce.jpgd.datasets import (
    LARGE_FAULT,
    SMALL_FAULT,
    SPEEDS_RPM,
    BearingDataConfig,
)
from experiments.reproduce.jpgd.networks import NETWORK_BUILDERS
from experiments.reproduce.jpgd.trials import (
    JointTrainingBudget,
    JointTrainingResults,
    JointTrainingTrial,
)
from pipelines.reporting.document import Cell, Section, Table

REFERENCE_RPM = SPEEDS_RPM[0]
"""The shaft speed of the paper's Tables 3 and 4."""
_ATTACKS = ("FGSM", "BIM", "SPGD", "PGD", "C&W")
_METRIC_NAMES = {"Clean": "clean", "SPGD": "spgd", "PGD": "robust"}
_HEADER = ("Clean", "Paper", "SPGD", "Paper", "PGD")
_TRAINING_NAMES = {False: "baseline", True: "joint"}


@dataclass(frozen=True)
class JointTrainingPlan:
    """The training budgets, and the trials behind each table."""

    speed_budget: JointTrainingBudget
    """For the four speeds."""
    comparison_budget: JointTrainingBudget
    """For Tables 3 and 4."""
    interpretation_budget: JointTrainingBudget
    """For the other interpretations of the paper's setup."""

    def build_speed_trial(self, rpm: int, joint: bool) -> JointTrainingTrial:
        return JointTrainingTrial(
            BearingDataConfig(rpm),
            self.speed_budget,
            joint,
            include_diagnostics=rpm == REFERENCE_RPM,
        )

    def build_network_trial(self, name: str, joint: bool) -> JointTrainingTrial:
        return JointTrainingTrial(
            BearingDataConfig(REFERENCE_RPM), self.comparison_budget, joint, name, attacks=_ATTACKS
        )

    def build_hyperparameter_trial(
        self, learning_rate: float, epsilon: float, alpha: float
    ) -> JointTrainingTrial:
        return JointTrainingTrial(
            BearingDataConfig(REFERENCE_RPM),
            self.comparison_budget,
            learning_rate=learning_rate,
            epsilon=epsilon,
            alpha=alpha,
        )

    def build_interpretation_trial(self, name: str, joint: bool) -> JointTrainingTrial:
        return JointTrainingTrial(_INTERPRETATIONS[name][0], self.interpretation_budget, joint)

    def list_trials(self) -> list[JointTrainingTrial]:
        """Return every trial, slowest first, so that the workers finish at about the same time."""
        trials = []
        for joint in (True, False):
            trials += [self.build_network_trial(name, joint) for name in reversed(NETWORK_BUILDERS)]
            trials += [self.build_speed_trial(rpm, joint) for rpm in SPEEDS_RPM]
            trials += [self.build_interpretation_trial(name, joint) for name in _INTERPRETATIONS]
        return trials + [
            self.build_hyperparameter_trial(*hyperparameters)
            for hyperparameters in paper_results.ACCURACY_BY_HYPERPARAMETERS
        ]


_INTERPRETATIONS = {
    "window": (
        BearingDataConfig(REFERENCE_RPM, (SMALL_FAULT, LARGE_FAULT), "window"),
        "Both fault sizes, scaled per window",
    ),
    "shared": (
        BearingDataConfig(REFERENCE_RPM, (SMALL_FAULT, LARGE_FAULT)),
        "Both fault sizes, one shared scale",
    ),
}


def build_speed_section(
    plan: JointTrainingPlan, results: JointTrainingResults
) -> tuple[list[Measurement], Section]:
    rows, table_rows = [], []
    for rpm in sorted(SPEEDS_RPM):
        for joint, paper_accuracy in (
            (False, paper_results.BASELINE_ACCURACY),
            (True, paper_results.JOINT_ACCURACY),
        ):
            accuracy = results[plan.build_speed_trial(rpm, joint)].accuracy
            rows += _build_result_rows(
                "" if joint else "baseline_", str(rpm), accuracy, paper_accuracy[rpm]
            )
            table_rows.append(
                [f"{rpm} rpm", _TRAINING_NAMES[joint], *_build_cells(accuracy, paper_accuracy[rpm])]
            )
    caption = (
        f"Accuracy at ε = {paper_results.EPSILON} (Table 2). SPGD is the paper's attack of "
        f"{paper_results.SPGD_STEPS} steps. PGD has {plan.speed_budget.pgd_steps} steps and "
        f"{plan.speed_budget.pgd_restarts} restarts."
    )
    table = Table(caption, ["Speed", "Training", *_HEADER], table_rows, 3, headline=True)
    return rows, Section("Four speeds", [table])


def build_network_section(
    plan: JointTrainingPlan, results: JointTrainingResults
) -> tuple[list[Measurement], Section]:
    rows: list[Measurement] = []
    table_4_rows = []
    table_2_rows: list[list[Cell]] = []
    for name in NETWORK_BUILDERS:
        paper_accuracy = paper_results.ACCURACY_BY_ATTACK[name]
        for joint, training in _TRAINING_NAMES.items():
            accuracy = results[plan.build_network_trial(name, joint)].accuracy
            table_2_rows.append([name, training, *(accuracy[attack] for attack in paper_accuracy)])
            rows += (
                Measurement(
                    f"attacked_accuracy/{name}/{training}/{attack.replace('&', '')}".lower(),
                    accuracy[attack],
                    paper_accuracy[attack] if joint else None,
                )
                for attack in paper_accuracy
            )
        table_2_rows.append([name, "paper", *paper_accuracy.values()])
        rows += _build_result_rows(
            "network_", name.lower(), accuracy, paper_results.ACCURACY_BY_NETWORK[name]
        )
        table_4_rows.append(
            [name, *_build_cells(accuracy, paper_results.ACCURACY_BY_NETWORK[name])]
        )
    parts = [
        Table(
            f"Accuracy under each attack at {REFERENCE_RPM} rpm (the rest of Table 2).",
            ["Network", "Training", *paper_results.ACCURACY_BY_ATTACK["CNN"]],
            table_2_rows,
            3,
        ),
        Table(
            "Each network after joint training (Table 4).", ["Network", *_HEADER], table_4_rows, 3
        ),
    ]
    return rows, Section("Networks and attacks", parts)


def build_hyperparameter_section(
    plan: JointTrainingPlan, results: JointTrainingResults
) -> tuple[list[Measurement], Section]:
    rows, table_rows = [], []
    for hyperparameters, paper_accuracy in paper_results.ACCURACY_BY_HYPERPARAMETERS.items():
        accuracy = results[plan.build_hyperparameter_trial(*hyperparameters)].accuracy
        rows += _build_result_rows(
            "setting_", "/".join(map(str, hyperparameters)), accuracy, paper_accuracy
        )
        table_rows.append([*hyperparameters, *_build_cells(accuracy, paper_accuracy)])
    caption = (
        f"Joint training at {REFERENCE_RPM} rpm with other hyperparameters (Table 3). Each model "
        f"is attacked with its own ε. SPGD's {paper_results.SPGD_STEPS} steps of 0.001 "
        "cannot reach an ε of 0.05; PGD's steps can."
    )
    return rows, Section(
        "Hyperparameters",
        [Table(caption, ["Learning rate", "ε", "Step size", *_HEADER], table_rows, 3)],
    )


def build_interpretation_section(
    plan: JointTrainingPlan, results: JointTrainingResults
) -> tuple[list[Measurement], Section]:
    accuracies = {
        (name, description): [
            results[plan.build_interpretation_trial(name, joint)].accuracy
            for joint in _TRAINING_NAMES
        ]
        for name, (_, description) in _INTERPRETATIONS.items()
    }
    accuracies["larger-faults", f"Trained on {SMALL_FAULT}, tested on {LARGE_FAULT}"] = [
        results[plan.build_speed_trial(REFERENCE_RPM, joint)].large_fault_accuracy
        for joint in _TRAINING_NAMES
    ]
    rows: list[Measurement] = []
    table_rows: list[list[Cell]] = []
    for (name, description), accuracy_pair in accuracies.items():
        scores = {
            f"reading_{_METRIC_NAMES[attack]}_accuracy/{name}/{training}": accuracy[attack]
            for training, accuracy in zip(_TRAINING_NAMES.values(), accuracy_pair, strict=True)
            for attack in ("Clean", "PGD")
        }
        rows += (Measurement(*score) for score in scores.items())
        table_rows.append([description, *scores.values()])
    introduction = (
        "The paper gives neither its fault sizes nor the signal segment whose extremes set the "
        "scale, and both determine ε in physical units. Scaling each window separately shrinks ε "
        "for low-amplitude windows. One scale that includes the larger faults' peaks nearly "
        "doubles it. The last row tests on bearings that were not in training, with their peaks "
        "clipped to the training scale."
    )
    header = ["Interpretation", "Baseline: clean", "PGD", "Joint: clean", "PGD"]
    return rows, Section(
        "Other interpretations",
        [introduction, Table(f"Accuracy at {REFERENCE_RPM} rpm.", header, table_rows, 3)],
    )


def _build_result_rows(
    prefix: str, key: str, accuracy: dict[str, float], paper_accuracy: tuple[float, float]
) -> list[Measurement]:
    return [
        Measurement(
            f"{prefix}{metric}_accuracy/{key}", accuracy[attack], paper_accuracy[attack != "Clean"]
        )
        for attack, metric in _METRIC_NAMES.items()
    ]


def _build_cells(accuracy: dict[str, float], paper_accuracy: tuple[float, float]) -> list[Cell]:
    return [
        accuracy["Clean"],
        paper_accuracy[0],
        accuracy["SPGD"],
        paper_accuracy[1],
        accuracy["PGD"],
    ]
