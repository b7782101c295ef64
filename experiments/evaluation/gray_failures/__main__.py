"""Usage: `python -m experiments.evaluation.gray_failures DATA_DIR OUTPUT_DIR [CASE...]`."""

from experiments.evaluation.case_runner import Case, run_evaluation_command
from experiments.evaluation.gray_failures import ablation, attribution, exposure, memory_cap

CASES: dict[str, Case] = {
    "attribution": attribution.evaluate_attribution,
    "benign": attribution.evaluate_benign_activity,
    "mitigation": ablation.evaluate_mitigation,
    "exposure": exposure.evaluate_exposure,
    "memory-cap": memory_cap.evaluate_memory_cap,
}

if __name__ == "__main__":
    run_evaluation_command(CASES)
