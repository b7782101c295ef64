"""Usage: `python -m experiments.evaluation.guard DATA_DIRECTORY OUTPUT_DIRECTORY [CASE...]`."""

from functools import partial

from experiments.evaluation.case_runner import Case, run_evaluation_command
from experiments.evaluation.guard import detection, estimation, robustness

CASES: dict[str, Case] = {
    "wind-turbine": detection.evaluate_wind_turbine,
    "ett": detection.evaluate_ett,
    "batadal": detection.evaluate_batadal,
    "tep": detection.evaluate_tep,
    "hydraulic": detection.evaluate_hydraulic,
    "skab": detection.evaluate_skab,
    **{
        f"{hazard}-{name}": partial(evaluate, name)
        for name in ("hydraulic", "cwru", "ajp")
        for hazard, evaluate in [
            ("noise", robustness.evaluate_noise),
            ("failures", robustness.evaluate_channel_failures),
        ]
    },
    **{
        f"estimate-{name}": partial(estimation.evaluate_estimate, name)
        for name in ("hydraulic", "cwru", "ajp", "fan-unbalance", "tep", "skab")
    },
}

if __name__ == "__main__":
    run_evaluation_command(CASES)
