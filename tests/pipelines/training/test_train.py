from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import f1_score

from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.errors import InputError


def simulate_level_classes(counts, channels, steps, seed=0):
    """Return a simulated dataset whose classes differ in the mean of channel 0."""
    y = np.repeat(np.arange(len(counts)), counts)
    x = np.random.default_rng(seed).standard_normal((len(y), channels, steps), np.float32)
    x[:, 0] += 10 * y[:, None]
    names = [tuple(map(str, range(count))) for count in (channels, len(counts))]
    return Dataset(x, names[0], ReadOptions(), "simulated", y, names[1], 0)


def test_train_gives_three_accurate_pipelines_and_finds_critical_channel(bundle, simulate_machine):
    test_data = simulate_machine(seed=1)
    assert len(bundle.pipelines) == 3
    for predictor in (*bundle.pipelines.values(), bundle.fallback):
        assert np.mean(predictor(test_data.x).argmax(1) == test_data.y) > 0.97
    assert bundle.channel_cost[0] > 0.4
    assert bundle.channel_cost[1] < 0.1
    assert bundle.channel_reliance[0] > max(0.4, bundle.channel_reliance[1])


@pytest.mark.parametrize("channel", [0, 1])
def test_channel_reliance_equals_f1_loss_on_new_data_with_channel_stuck(
    bundle, simulate_machine, channel
):
    """Near ties decide which pipelines win, and some of them do fail when `spare` sticks."""
    test_data = simulate_machine(seed=1)
    signal = test_data.x[:, channel]
    offsets = np.random.default_rng(0).uniform(-2, 2, (len(signal), 1))
    signal[:] = signal.mean() + signal.std() * offsets
    f1 = f1_score(test_data.y, bundle.bare(test_data.x).argmax(1), average="macro")
    assert bundle.channel_reliance[channel] == pytest.approx(1 - f1, abs=0.15)


def test_fallback_masked_channel_uses_redundant_channel(train_uncalibrated):
    dataset = simulate_level_classes([80, 80], 3, 16)
    dataset.x[:, 1] += 2 * dataset.y[:, None]
    bundle, _ = train_uncalibrated(dataset)
    dataset.x[:, 0] = np.nan
    assert np.mean(bundle.fallback(dataset.x).argmax(1) == dataset.y) > 0.97
    assert bundle.channel_cost.max() < 0.05


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("counts", "channels", "steps"),
    [
        pytest.param([5, 5], 1, 1, id="ten rows of one channel"),
        pytest.param([150, 40, 2, 1], 3, 2, id="rare classes"),
        pytest.param([40, 0, 40], 2, 16, id="an absent class"),
        pytest.param([60, 60], 300, 1, id="hundreds of channels"),
    ],
)
def test_train_extreme_shapes_is_accurate(train_uncalibrated, counts, channels, steps):
    bundle, _ = train_uncalibrated(simulate_level_classes(counts, channels, steps))
    test_data = simulate_level_classes([10 * count for count in counts], channels, steps, seed=1)
    predicted = bundle.bare(test_data.x).argmax(1)
    assert np.mean((predicted == test_data.y) & ~bundle.unknown(test_data.x)) > 0.95


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_train_constant_and_missing_channels_is_accurate(train_uncalibrated):
    dataset, test_data = (
        simulate_level_classes([60, 60], 4, 16),
        simulate_level_classes([60, 60], 4, 16, seed=1),
    )
    dataset.x[:, 1] = test_data.x[:, 1] = 5
    dataset.x[:, 2] = np.nan
    dataset.x[::3, :, ::5] = np.inf
    dataset.x[7] = np.nan
    test_data.x[:, 2] += 1000  # The sensor that was dead in training now works.
    bundle, _ = train_uncalibrated(dataset)
    assert (bundle.bare(test_data.x).argmax(1) == test_data.y).all()
    assert bundle.unknown(test_data.x).mean() <= 0.02


def test_train_undetectable_fault_keeps_healthy_recall(train_uncalibrated):
    dataset = simulate_level_classes([40] * 8, 2, 4)
    dataset.x[dataset.y == 1, 0] -= 10
    test_data = simulate_level_classes([200], 2, 4, seed=1)
    assert np.mean(train_uncalibrated(dataset)[0].bare(test_data.x).argmax(1) == 0) > 0.7


def test_train_test_split_does_not_affect_the_pipelines(train_uncalibrated):
    dataset = replace(simulate_level_classes([60, 60], 2, 4), held_out=np.arange(120) % 60 >= 40)
    first, _ = train_uncalibrated(dataset)
    dataset.x[dataset.held_out] += 100
    second, _ = train_uncalibrated(dataset)
    np.testing.assert_array_equal(first.bare(dataset.x), second.bare(dataset.x))


@pytest.mark.parametrize(
    ("counts", "steps", "message"),
    [
        ([4, 4], 1, "at least 10"),
        ([1] * 101, 1, "101 classes"),
        ([5, 5], 300_000, "smaller --window"),
    ],
)
def test_train_dataset_beyond_limit_raises(train_uncalibrated, tmp_path, counts, steps, message):
    with pytest.raises(InputError, match=message):
        train_uncalibrated(simulate_level_classes(counts, 1, steps), tmp_path / "bundle")
    assert not list(tmp_path.iterdir())


def test_train_progress_is_monotonic_and_ends_at_one(train_uncalibrated):
    updates = []
    train_uncalibrated(
        simulate_level_classes([20, 20], 1, 1), progress=lambda *pair: updates.append(pair)
    )
    stages, fractions = zip(*updates, strict=True)
    assert "Trying the default candidates (1 of 8)" in stages
    assert list(fractions) == sorted(fractions)
    assert fractions[-1] == 1


def test_train_command_rejects_nonempty_output_before_reading_data(run_fogward, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    process = run_fogward("train", "missing.csv", "--out", tmp_path)
    assert process.returncode == 2
    assert "is not a bundle" in process.stderr
