import numpy as np
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.metrics import f1_score

from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset, load_machine_datasets
from pipelines.data.splitting import split_dataset


def test_ajp_is_seeded_and_differs_between_machines():
    datasets = load_machine_datasets("ajp", ReadOptions())
    np.testing.assert_array_equal(datasets[0].x, load_dataset("ajp").x)
    assert not np.array_equal(datasets[0].x, datasets[1].x)
    assert not np.array_equal(
        datasets[0].x, load_machine_datasets("ajp", ReadOptions(), 1, seed=1)[0].x
    )
    for machine in datasets:
        assert machine.x.shape == (1520, 10, 64)
        assert "simulated" in machine.source
        assert machine.classes[machine.healthy] == "conforming"
        assert (machine.y.mean(), len(set(machine.group))) == (0.4, 95)


def test_ajp_f1_drops_with_stuck_sensor_and_recovers_without_it():
    train, test = split_dataset(load_dataset("ajp"), 0.3, np.random.default_rng(0))

    def compute_f1(x, channels):
        def summarize(x):
            return np.c_[x[:, channels].mean(axis=2), x[:, channels].std(axis=2)]

        model = ExtraTreesClassifier(40, random_state=0).fit(summarize(train.x), train.y)
        return f1_score(test.y, model.predict(summarize(x)), average="macro")

    stuck = test.x.copy()
    stuck[:, 0] = train.x[:, 0].mean() - 1.5 * train.x[:, 0].std()
    assert compute_f1(test.x, slice(None)) > 0.95
    assert compute_f1(stuck, slice(None)) < 0.75
    assert compute_f1(stuck, slice(1, None)) > 0.88
    assert compute_f1(test.x, slice(6, None)) < 0.6


def test_hydraulic_partitions_split_with_every_regime_and_class(public_data):
    datasets = load_machine_datasets("hydraulic", ReadOptions())
    assert sum(map(len, datasets)) == 2205
    assert sum(len(set(machine.group)) for machine in datasets) == len(
        set(load_dataset("hydraulic").group)
    )
    for machine in datasets:
        for subset in split_dataset(machine, 0.25, np.random.default_rng(0)):
            assert len(set(zip(subset.regime, subset.y, strict=True))) == 6
