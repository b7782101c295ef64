"""Measures the smallest offset in each channel that the guard reveals, by adding offsets.

An offset is added to runs of healthy windows and to their context, so it is a lasting change and
not a sudden step. All channels and both directions are searched together, in few guard calls.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import batched, pairwise

import numpy as np

from pipelines.arrays import UNKNOWN_CLASS, Bools, Floats, Ints, Windows
from pipelines.backtest.machine_replay import find_faulty_windows
from pipelines.bundle import Bundle
from pipelines.guard.answer import CONTEXT_WINDOWS, Answer, Status
from pipelines.guard.batches import Batch, merge_batches
from pipelines.guard.guard import Guard

DETECTION_RATE = 0.9
"""The fraction of healthy windows that a revealed offset turns into `unknown` or a fault.

An `untrusted` healthy prediction does not count, because it raises no alarm.
"""
CONFUSION_RATE = 0.2
"""The fraction of healthy windows that an offset must turn into a trusted known fault."""
_RELATIVE_OFFSET_RANGE = (2.0**-11, 2.0**5)
"""The bounds of the search, relative to the range of a channel's reference readings."""
_TOLERANCE = 1.15
"""The search ends once it knows an offset to within this factor."""
_GUIDED_STEP_COUNT, _BISECTION_STEP_COUNT = 4, 7
_RUN_WINDOWS = 10
_MAX_RUN_COUNT = 12
_WINDOW_OVERHEAD_VALUES = 120
"""The guard's fixed cost per window, as the number of readings that cost as much."""
_MAX_BUDGET_FACTOR = 4
"""The budget may be exceeded by this factor, so that every channel gets one run."""
_MAX_VALUES_PER_CALL = 2_000_000


@dataclass(frozen=True)
class FaultConfusion:
    """An offset that makes healthy windows pass as a known fault, with a trusted status."""

    offset: float
    fault: str
    rate: float


@dataclass(frozen=True)
class ChannelSensitivity:
    channel: str
    increase: float | None
    """The smallest revealed increase, in the channel's unit. None if no tested one is revealed."""
    decrease: float | None
    """Like `increase`, and also positive."""
    confusion: FaultConfusion | None


@dataclass(frozen=True)
class Sensitivity:
    window_count: int
    """The number of healthy windows to which each offset was added."""
    channels: tuple[ChannelSensitivity, ...]
    """The monitored channels, or as many of them as the budget allowed."""


@dataclass(frozen=True)
class _Run:
    windows: Windows
    """The context, followed by the scored windows."""
    context_length: int


def measure_sensitivity(
    guard: Guard,
    streams: Sequence[tuple[Windows, Bools]],
    budget_values: int,
    disabled_channels: Collection[str] = (),
) -> Sensitivity:
    """Return each monitored channel's sensitivity.

    Each of `streams` is one machine's windows in time order, with a mask of the healthy ones.
    `budget_values` bounds the work, as the number of readings that the guard processes. It sets
    the number of windows and, if one run of them far exceeds it, the number of channels.
    """
    bundle = guard.bundle
    is_monitored = np.isfinite(bundle.features.centre).all(1)
    channels = np.flatnonzero(is_monitored & ~np.isin(bundle.channels, list(disabled_channels)))
    has_known_faults = len(bundle.classes) > 1 and bundle.healthy is not None
    window_cost = len(bundle.channels) * bundle.steps + _WINDOW_OVERHEAD_VALUES
    run_budget = budget_values / ((CONTEXT_WINDOWS + _RUN_WINDOWS) * window_cost)
    step_count = _BISECTION_STEP_COUNT if has_known_faults else _GUIDED_STEP_COUNT
    channels = channels[: max(int(_MAX_BUDGET_FACTOR * run_budget / (2 * step_count)), 1)]

    def prepare_trials(trial_count: int) -> _OffsetTrials | None:
        runs = _select_runs(streams, int(np.clip(run_budget / trial_count, 1, _MAX_RUN_COUNT)))
        trials = _OffsetTrials(guard, runs, disabled_channels) if runs else None
        return trials if trials and trials.is_healthy.any() else None

    if not len(channels) or not (trials := prepare_trials(2 * step_count * len(channels))):
        return Sensitivity(0, ())
    trial_channels, signs = np.repeat(channels, 2), np.tile([1, -1], len(channels))
    bounds = np.repeat(_get_offset_bounds(bundle, channels), 2, axis=0)
    # A known fault can be predicted at any anomaly score, so the score then guides no search.
    detected = _search_offsets(
        trials, trial_channels, signs, bounds, DETECTION_RATE, is_guided=not has_known_faults
    )
    directions = zip(trial_channels.tolist(), signs.tolist(), strict=True)
    rows = np.flatnonzero([direction in trials.confused_directions for direction in directions])
    confusions = trials.confusions
    # Few offsets pass as a known fault, so the smallest of them is sought on more windows.
    if len(rows) and (more_trials := prepare_trials(2 * _BISECTION_STEP_COUNT * len(rows))):
        _search_offsets(
            more_trials, trial_channels[rows], signs[rows], bounds[rows], CONFUSION_RATE
        )
        confusions |= more_trials.confusions
    sizes = [None if np.isnan(size) else size for size in detected.tolist()]
    return Sensitivity(
        int(trials.is_healthy.sum()),
        tuple(
            ChannelSensitivity(bundle.channels[channel], *pair, confusions.get(channel))
            for channel, pair in zip(channels.tolist(), batched(sizes, 2, strict=True), strict=True)
        ),
    )


def _get_offset_bounds(bundle: Bundle, channels: Ints) -> Floats:
    """Return the smallest and largest offset to try in each of `channels`, as two columns."""
    reference = np.ma.masked_invalid(bundle.reference.x[:, channels])
    ranges = np.ma.filled(np.ptp(reference, axis=(0, 2)), 0).astype(float)
    scales = np.where(ranges > 0, ranges, np.abs(reference).max((0, 2)).filled(1).clip(min=1))
    periods = bundle.manifest.audit.angles
    max_offsets = [periods.get(bundle.channels[channel], np.inf) / 2 for channel in channels]
    return np.asarray(np.minimum(np.outer(scales, _RELATIVE_OFFSET_RANGE), np.c_[max_offsets]))


def _select_runs(streams: Sequence[tuple[Windows, Bools]], run_count: int) -> list[_Run]:
    """Return up to `run_count` evenly spaced runs of healthy windows, with healthy context.

    Only runs of at least half the greatest length, context included, are candidates.
    """
    candidates = []
    for x, is_healthy in streams:
        edges = np.flatnonzero(np.diff(is_healthy, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2).tolist():
            for stop in range(end, start, -_RUN_WINDOWS):
                windows = x[max(stop - _RUN_WINDOWS - CONTEXT_WINDOWS, start) : stop]
                candidates.append(_Run(windows, max(len(windows) - _RUN_WINDOWS, 0)))
    max_length = max((len(run.windows) for run in candidates), default=0)
    candidates = [run for run in candidates if 2 * len(run.windows) >= max_length]
    run_count = min(run_count, len(candidates))
    return [
        candidates[(2 * index + 1) * len(candidates) // (2 * run_count)]
        for index in range(run_count)
    ]


class _OffsetTrials:
    """Predicts the runs with an offset in one channel, and records the smallest confusions."""

    def __init__(self, guard: Guard, runs: list[_Run], disabled_channels: Collection[str]) -> None:
        self._guard, self._runs, self._disabled_channels = guard, runs, disabled_channels
        edges = np.cumsum([0, *(len(run.windows) - run.context_length for run in runs)])
        self._run_indices = [np.arange(start, end) for start, end in pairwise(edges)]
        self.confusions: dict[int, FaultConfusion] = {}
        self.confused_directions: set[tuple[int, int]] = set()
        """The channel and sign of each offset that made any window a trusted known fault."""
        (answer,) = self._predict_trials([(0, 0.0)])
        self.is_healthy = ~find_faulty_windows(guard.bundle, answer)
        """Marks the scored windows that are predicted as healthy without an offset."""

    def run(self, channels: Ints, offsets: Floats) -> tuple[Floats, Floats]:
        """Return, for each channel and offset, the rate of faulty windows and the anomaly scores.

        Both cover the windows that are healthy without an offset.
        """
        trials = list(zip(channels.tolist(), offsets.tolist(), strict=True))
        trials_per_call = _MAX_VALUES_PER_CALL // sum(run.windows.size for run in self._runs)
        rates, scores = [], []
        for chunk in batched(trials, max(trials_per_call, 1), strict=False):
            for (channel, offset), answer in zip(chunk, self._predict_trials(chunk), strict=True):
                is_faulty = find_faulty_windows(self._guard.bundle, answer) & self.is_healthy
                rates.append(is_faulty.sum() / self.is_healthy.sum())
                assert answer.anomaly_score is not None
                scores.append(answer.anomaly_score[self.is_healthy])
                is_trusted = answer.status != Status.UNTRUSTED
                self._record_confusion(channel, offset, answer.classes[is_faulty & is_trusted])
        return np.array(rates), np.array(scores)

    def _predict_trials(self, trials: Sequence[tuple[int, float]]) -> list[Answer]:
        """Return one answer for all scored windows, for each channel and offset."""
        batches, contexts = [], []
        for channel, offset in trials:
            for run in self._runs:
                windows = run.windows.copy()
                windows[:, channel] += offset
                contexts.append(windows[: run.context_length])
                batches.append(windows[run.context_length :])
        answers = self._guard.answer(
            batches, context=contexts, disabled_channels=self._disabled_channels
        )
        return [
            merge_batches(list(map(Batch, self._run_indices, run_answers, strict=True)))
            for run_answers in batched(answers, len(self._runs), strict=True)
        ]

    def _record_confusion(self, channel: int, offset: float, trusted_faults: Ints) -> None:
        known_faults = trusted_faults[trusted_faults != UNKNOWN_CLASS]
        rate = len(known_faults) / int(self.is_healthy.sum())
        if rate:
            self.confused_directions.add((channel, 1 if offset > 0 else -1))
        previous = self.confusions.get(channel)
        if rate >= CONFUSION_RATE and (previous is None or abs(offset) < abs(previous.offset)):
            fault = self._guard.bundle.classes[np.bincount(known_faults).argmax()]
            self.confusions[channel] = FaultConfusion(offset, fault, rate)


def _search_offsets(
    trials: _OffsetTrials,
    channels: Ints,
    signs: Ints,
    bounds: Floats,
    rate: float,
    is_guided: bool = False,
) -> Floats:
    """Return, for each channel and sign, the smallest tried size that reaches `rate`, or NaN.

    The search bisects `bounds` on a log scale. If `is_guided`, its first steps go to where an
    anomaly score that is proportional to the offset would pass 1. A size is rounded to two
    significant digits before it is tried, so each result has really been tried.
    """
    low, high = bounds.T.copy()
    smallest = np.full(len(channels), np.nan)
    guesses = high / _RELATIVE_OFFSET_RANGE[1] if is_guided else smallest.copy()
    active = np.arange(len(channels))
    for step in range(_GUIDED_STEP_COUNT + _BISECTION_STEP_COUNT):
        if not len(active):
            break
        is_guessed = (low < guesses) & (guesses < high) & (step < _GUIDED_STEP_COUNT)
        sizes = np.where(is_guessed, guesses, np.sqrt(low * high))[active]
        sizes = np.array([float(f"{size:.2g}") for size in sizes])
        rates, scores = trials.run(channels[active], signs[active] * sizes)
        is_reached = rates >= rate
        smallest[active[is_reached]] = high[active[is_reached]] = sizes[is_reached]
        low[active[~is_reached]] = sizes[~is_reached]
        is_done = high[active] <= _TOLERANCE * low[active]
        if is_guided:
            score = np.quantile(scores, 1 - rate, axis=1, method="higher").clip(min=1e-9)
            guesses[active] = sizes * np.sqrt(_TOLERANCE) / score
            is_done |= is_reached & (score >= 1) & (score <= _TOLERANCE)
        active = active[~is_done]
    return smallest
