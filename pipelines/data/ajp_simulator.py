"""Simulated aerosol jet printers, after the case study of FAIR (its section 3.1).

As in the paper, 95 prints of six process variables are augmented by time warping, pooling and
convolution; four channels of noise are added; and each machine's labels come from one network
whose last layer is perturbed.

Departures: the paper's prints were measured and its network was trained.
Here the prints are sampled from a model of a clogging nozzle, and the weights are fixed.
"""

import numpy as np

from pipelines.arrays import Floats
from pipelines.data.dataset import ReadOptions
from pipelines.data.dataset_builder import RawRecords
from pipelines.data.labels import Categorical
from pipelines.errors import InputError, Setting

DATASET_NAME = "ajp"
CHANNELS = (
    *("atomizer_flow", "sheath_flow", "current", "nozzle_x", "nozzle_y", "nozzle_vibration"),
    *("noise_1", "noise_2", "noise_3", "noise_4"),
)
CLASSES = ("conforming", "nonconforming")
PRINT_COUNT = 95
COPIES_PER_PRINT = 16
DEFAULT_STEPS = 64
NONCONFORMING_FRACTION = 0.4

# Convert standardized values to sccm, sccm, A, mm, mm and g.
_CHANNEL_MEANS = np.array([30.0, 60.0, 0.45, 10.0, 5.0, 0.0])
_CHANNEL_SCALES = np.array([1.5, 2.0, 0.02, 4.0, 2.0, 0.05])
_COPY_OFFSET_SD = np.array([0.2, 0.2, 0.2, 0.06, 0.06, 0.02])
_SENSOR_NOISE_SD = np.array([0.1, 0.1, 0.1, 0.02, 0.02, 0.1])

# Inputs: the means of the two flows and the current, and the log SD of the vibration.
_HIDDEN_WEIGHTS = 0.5 * np.array(
    [[-1.0, 0.2, 0.0, 0.0], [-0.7, 0.0, -0.5, 0.0], [-0.3, 0.6, 0.0, 0.5], [0.0, 0.0, -0.4, 1.2]]
)
_OUTPUT_WEIGHTS = np.array([1.0, 0.8, 0.5, 0.4])


def format_source_name(machine_index: int) -> str:
    return f"{DATASET_NAME} (simulated), machine {machine_index + 1}"


def simulate_machine(
    read_options: ReadOptions, machine_index: int = 0, seed: int = 0
) -> RawRecords:
    """Return the labelled windows of one machine. Machines with one `seed` share base prints."""
    steps = DEFAULT_STEPS if read_options.window is None else read_options.window
    if not 8 <= steps <= 1024:
        raise InputError(
            t"{Setting('window')} must be from 8 to 1,024 for this simulation, not {steps}."
        )
    prints = _generate_base_prints(steps, np.random.default_rng([seed, 0]))
    rng = np.random.default_rng([seed, 1 + machine_index])
    group = rng.permutation(np.repeat(np.arange(PRINT_COUNT), COPIES_PER_PRINT))
    process = _augment_prints(prints[group], rng)
    score = _compute_defect_score(
        process, _OUTPUT_WEIGHTS + rng.normal(0, 0.25, len(_OUTPUT_WEIGHTS))
    )
    is_faulty = score > np.quantile(score, 1 - NONCONFORMING_FRACTION)
    process += rng.standard_normal(process.shape) * _SENSOR_NOISE_SD[:, None]
    noise = rng.standard_normal((len(group), len(CHANNELS) - len(_CHANNEL_MEANS), steps))
    x = np.concatenate(
        [process * _CHANNEL_SCALES[:, None] + _CHANNEL_MEANS[:, None], noise], axis=1
    )
    return RawRecords(x, CHANNELS, read_options, Categorical(is_faulty.astype(int), CLASSES), group)


def _generate_base_prints(steps: int, rng: np.random.Generator) -> Floats:
    """Return the standardized process variables, with shape (PRINT_COUNT, 6, steps).

    A clog lowers the atomizer flow and the current, and raises the sheath flow and the vibration.
    """
    t = np.linspace(0, 1, steps)

    def draw_normal(mean: float, sd: float) -> Floats:
        return rng.normal(mean, sd, (PRINT_COUNT, 1))

    def draw_wave(cycles: float) -> Floats:
        return np.sin(
            2 * np.pi * (draw_normal(cycles, cycles / 10) * t + rng.random((PRINT_COUNT, 1)))
        )

    is_clogged = np.arange(PRINT_COUNT)[:, None] < NONCONFORMING_FRACTION * PRINT_COUNT
    clog_severity = (np.where(is_clogged, 1.0, -0.7) + draw_normal(0, 0.3)) + 0.3 * is_clogged * (
        t - 0.5
    )
    raster = np.arcsin(np.sin(2 * np.pi * (2 * t + draw_normal(0, 0.02))))
    signals = [
        -clog_severity + draw_normal(0, 0.15) + 0.3 * draw_wave(2),
        0.7 * clog_severity + draw_normal(0, 0.45) + 0.3 * draw_wave(1.5),
        -0.7 * clog_severity + draw_normal(0, 0.45) + 0.25 * draw_wave(3),
        raster * draw_normal(1, 0.05) + draw_normal(0, 0.1),
        (3 * t - 1.5) * draw_normal(1, 0.05) + draw_normal(0, 0.1),
        np.exp(0.25 * clog_severity + draw_normal(0, 0.15)) * (draw_wave(6) + 0.3 * draw_wave(11)),
    ]
    return np.stack(signals, axis=1)


def _augment_prints(x: Floats, rng: np.random.Generator) -> Floats:
    """Time-warp and offset every print in `x`, then pool a third and convolve another third."""
    print_count, channel_count, steps = x.shape
    t = np.linspace(0, 1, steps)
    warp = rng.normal(0, 0.02, (print_count, 2)) @ np.sin(np.pi * np.outer([1, 2], t))
    positions = np.clip(t + warp, 0, 1)[:, None] * (steps - 1)
    left_indices = np.minimum(positions.astype(int), steps - 2)
    left_values, right_values = (
        np.take_along_axis(x, left_indices, 2),
        np.take_along_axis(x, left_indices + 1, 2),
    )
    x = left_values + (right_values - left_values) * (positions - left_indices)
    step = np.arange(steps)
    pooling = (step[:, None] // 2 == step // 2).astype(float)
    convolution = np.maximum(2.0 - abs(step[:, None] - step), 0)
    method = rng.integers(3, size=print_count)
    for method_index, matrix in enumerate([pooling, convolution]):
        x[method == method_index] = x[method == method_index] @ (matrix / matrix.sum(axis=0))
    return np.asarray(x + rng.normal(0, _COPY_OFFSET_SD[:, None], (print_count, channel_count, 1)))


def _compute_defect_score(process: Floats, output_weights: Floats) -> Floats:
    inputs = np.column_stack([process[:, :3].mean(axis=2), np.log(process[:, 5].std(axis=1) / 0.7)])
    return np.asarray(np.tanh(inputs @ _HIDDEN_WEIGHTS.T) @ output_weights)
