import numpy as np
import pytest

from pipelines.guard import evidence
from pipelines.guard.evidence import Evidence
from pipelines.hazards.data_hazards import NoiseHazard, SensorFailureHazard, ShiftHazard
from pipelines.hazards.singular_pipeline import SingularPipeline


def make_pipelines_singular(machine, count):
    pipelines = dict(machine.bundle.pipelines)
    return pipelines | {
        name: SingularPipeline(pipelines[name], 1) for name in list(pipelines)[:count]
    }


def test_guard_clean_batches_have_no_findings_and_mostly_skip_diagnoser(printer):
    answers = printer.guard.answer([printer.sample_task(seed)[0] for seed in range(30)])
    assert not any(printer.get_hazard_findings(answer) for answer in answers)
    assert sum(answer.evidence is None for answer in answers) >= 24


@pytest.mark.parametrize("shape", ["stuck", "ramp"])
@pytest.mark.parametrize("level", [1, 2])
def test_guard_sensor_failure_reports_level_and_channels(printer, level, shape):
    rng = np.random.default_rng(level)
    for seed in range(5):
        hazard = SensorFailureHazard.draw(level, *printer.channel_statistics, rng, shape=shape)
        findings = printer.get_hazard_findings(
            printer.predict(hazard(printer.sample_task(seed)[0], rng))
        )
        assert list(findings) == ["sensor_failure"]
        assert findings["sensor_failure"].level == level
        names = tuple(printer.bundle.channels[index] for index in hazard.channels)
        assert findings["sensor_failure"].channels == names


def test_guard_stuck_sensor_evidence_gives_value_and_duration(printer):
    x, _ = printer.sample_task()
    x[:, 1] = 61.3
    (finding,) = printer.get_hazard_findings(printer.predict(x)).values()
    assert finding.evidence == "sheath_flow has been constant at 61.3 for 40 windows"


@pytest.mark.parametrize(("hazard", "kind"), [(NoiseHazard, "noise"), (ShiftHazard, "shift")])
def test_guard_distinguishes_noise_from_shift(printer, hazard, kind):
    rng = np.random.default_rng(0)
    batches = [
        hazard.draw(2, *printer.channel_statistics, rng)(printer.sample_task(seed)[0], rng)
        for seed in range(10)
    ]
    assert [
        list(printer.get_hazard_findings(answer)) for answer in printer.guard.answer(batches)
    ] == [[kind]] * 10


def test_guard_overlapping_hazards_are_all_reported(printer):
    rng, (x, _) = np.random.default_rng(0), printer.sample_task(imbalance=2)
    for hazard in (ShiftHazard, NoiseHazard, SensorFailureHazard):
        x = hazard.draw(2, *printer.channel_statistics, rng)(x, rng)
    kinds = [
        finding.kind for finding in printer.predict(x, make_pipelines_singular(printer, 1)).findings
    ]
    assert kinds == ["sensor_failure", "noise", "shift", "imbalance", "singular_pipeline"]


def test_guard_singular_pipelines_do_not_change_data_finding(printer):
    x, _ = printer.sample_task()
    x[:, 1] = 61.3
    with_singular_pipelines = printer.predict(x, make_pipelines_singular(printer, 2))
    with_disabled_pipelines = printer.predict(x, dict(list(printer.bundle.pipelines.items())[2:]))
    assert with_singular_pipelines.findings[0] == with_disabled_pipelines.findings[0]


def test_guard_uncalibrated_fault_models_are_detected(printer):
    x, _ = printer.sample_task()
    drifting = x.copy()
    drifting[:, 3] += np.linspace(0, 4 * printer.channel_statistics[0][3], x[:, 3].size).reshape(
        40, -1
    )
    assert printer.get_hazard_findings(printer.predict(drifting))["sensor_failure"].channels == (
        "nozzle_x",
    )
    assert "shift" in printer.get_hazard_findings(
        printer.predict(x + printer.channel_statistics[0][:, None])
    )


@pytest.mark.parametrize("level", [1, 2])
def test_guard_imbalance_is_reported_with_status_ok(printer, level):
    answer = printer.predict(printer.sample_task(imbalance=level)[0])
    assert [(finding.kind, finding.level) for finding in answer.findings] == [("imbalance", level)]
    assert not answer.status.any()


def test_guard_labels_change_findings_but_not_predictions(printer):
    x, _ = printer.sample_task()
    labelled = printer.predict(x, labels=[np.zeros(40, int)])
    assert [finding.kind for finding in labelled.findings] == ["imbalance"]
    assert np.array_equal(labelled.classes, printer.predict(x).classes)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_guard_singular_pipelines_are_identified(printer, count):
    findings = printer.get_hazard_findings(
        printer.predict(printer.sample_task()[0], make_pipelines_singular(printer, count))
    )
    assert list(findings) == ["singular_pipeline"]
    assert findings["singular_pipeline"].pipelines == tuple(printer.bundle.pipelines)[:count]


@pytest.mark.parametrize("label", [0, 1, 2])
def test_guard_single_class_batch_has_no_hazard(pump, label):
    """Includes a constant setpoint, and a valve that a known fault holds constant."""
    answer = pump.predict(pump.data.x[pump.data.y == label][:60])
    assert not pump.get_hazard_findings(answer)
    assert np.mean(answer.classes == label) > 0.95


def test_guard_valve_stuck_at_unseen_value_is_sensor_failure(pump):
    x = pump.data.x[pump.data.y == 0][:40].copy()
    x[:, 1] = 52
    assert pump.get_hazard_findings(pump.predict(x))["sensor_failure"].channels == ("valve",)


def test_guard_stopped_machine_is_shift_not_sensor_failure(pump):
    x, _ = pump.sample_task()
    x[:, [0, 1, 6, 7]] = 0
    answer = pump.predict(x)
    assert list(pump.get_hazard_findings(answer)) == ["shift"]
    assert "may have stopped" in answer.findings[0].evidence


def test_guard_tabular_stuck_column_is_sensor_failure(simulated_machines):
    table = simulated_machines["table"]
    x, _ = table.sample_task()
    assert not table.get_hazard_findings(table.predict(x))
    x[:, 17] = 0.5
    assert table.get_hazard_findings(table.predict(x))["sensor_failure"].channels == ("c17",)


def test_guard_diagnoses_each_batch_separately(printer):
    rng, (x, _) = np.random.default_rng(0), printer.sample_task()
    batches = [
        x,
        printer.sample_task(imbalance=2)[0],
        NoiseHazard.draw(2, *printer.channel_statistics, rng)(x, rng),
    ]
    answers = printer.guard.answer(batches)
    assert [[finding.kind for finding in answer.findings] for answer in answers] == [
        [],
        ["imbalance"],
        ["noise"],
    ]


def test_diagnoser_stored_evidence_accepts_late_labels(printer):
    x, _ = printer.sample_task()
    answer = printer.predict(x, thorough=True)
    stored = Evidence.from_flat(answer.evidence, len(printer.bundle.channels))
    late_performance = evidence.compute_performance(answer.votes, np.zeros(40, int), 0)[None]
    imbalance = [
        printer.guard.diagnoser(stored, performance=performance).levels[0, 3]
        for performance in (None, late_performance)
    ]
    assert [levels.argmax() for levels in imbalance] == [0, 2]
