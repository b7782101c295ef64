"""Benchmark cases for the commands that train, import or attack models."""

from experiments.bench.features import synthetic_data
from experiments.bench.features.case import (
    TRAINING_WINDOW_COUNT,
    BenchmarkCase,
    BenchmarkContext,
    InputSizes,
)
from experiments.bench.resource_monitor import ResourceUsage

_WINDOW_COUNTS = InputSizes("windows", None, TRAINING_WINDOW_COUNT)


def _measure_train(context: BenchmarkContext, window_count: int) -> ResourceUsage:
    """At the typical size, the output is the bundle that the other cases use."""
    return context.measure_training(
        window_count,
        context.bundle_directory if context.scale_factor == 1 else context.directory / "new",
    )


def _measure_import(context: BenchmarkContext, window_count: int) -> ResourceUsage:
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    windows = synthetic_data.simulate_windows(TRAINING_WINDOW_COUNT, seed=0)
    table = synthetic_data.simulate_table(len(windows) * synthetic_data.STEPS, seed=0)
    x, y = windows.reshape(len(windows), -1), table["fault"].to_numpy(str)[:: synthetic_data.STEPS]
    forest = RandomForestClassifier(50, random_state=0).fit(x, y)
    model_path = context.directory / "forest.onnx"
    model_path.write_bytes(to_onnx(forest, x[:1]).SerializeToString())
    reference = "--reference", context.ensure_csv(window_count), *synthetic_data.READ_OPTIONS
    return context.measure_cli("import", model_path, *reference, "--budget", 1, "--out", "imported")


def _measure_rebaseline(context: BenchmarkContext, window_count: int) -> ResourceUsage:
    return context.measure_cli(
        "rebaseline",
        context.trained_bundle,
        context.ensure_csv(window_count),
        "--out",
        "rebaselined",
    )


def _measure_attack(context: BenchmarkContext, window_count: int) -> ResourceUsage:
    """The number of attacked windows is proportional to `window_count`."""
    return context.measure_cli(
        "attack",
        context.trained_bundle,
        context.ensure_csv(window_count),
        "--windows",
        window_count // 30,
    )


def _measure_harden(context: BenchmarkContext, window_count: int) -> ResourceUsage:
    """Its two audits use few windows, because the `attack` case measures how an audit scales."""
    options = "--windows", 5, "--out", "hardened"
    return context.measure_cli(
        "harden", context.trained_bundle, context.ensure_csv(window_count), *options
    )


CASES = (
    BenchmarkCase("train", _measure_train, _WINDOW_COUNTS, is_slow=True),
    BenchmarkCase("import", _measure_import, _WINDOW_COUNTS, is_slow=True),
    BenchmarkCase("rebaseline", _measure_rebaseline, _WINDOW_COUNTS, is_slow=True),
    BenchmarkCase("attack", _measure_attack, _WINDOW_COUNTS),
    BenchmarkCase("harden", _measure_harden, _WINDOW_COUNTS, is_slow=True),
)
