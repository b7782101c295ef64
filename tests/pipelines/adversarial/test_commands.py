import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from fogward.cli import app
from pipelines.adversarial import bundle_hardening
from pipelines.adversarial.audit import report
from pipelines.adversarial.audit.attack_runner import AuditSettings
from pipelines.adversarial.audit.bundle_audit import audit_bundle
from pipelines.adversarial.audit.dataset import AttackDataset
from pipelines.adversarial.audit.results import (
    HardeningResult,
    HardeningVerdict,
    Proportion,
    serialize_result,
)
from pipelines.adversarial.evasion_hazard import EvasionHazard
from pipelines.bundle import Bundle
from pipelines.data.loader import load_dataset
from pipelines.errors import InputError
from pipelines.guard.answer import Status
from pipelines.guard.guard import Guard

FRAGILE = "<b>[/x]fragile"
SETTINGS = AuditSettings(strength_sd=0.5, batch_size=40, window_count=40, seed=0)
BASE_INSTALL_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["torch", "sklearn", "scipy", "pandas", "ray", "onnx", "jinja2"]))
from fogward.cli import main
main()
"""


def ignore_progress(*_):
    pass


@pytest.fixture(scope="module")
def bundle(sample_machine):
    return Bundle.open(sample_machine.bundle)


@pytest.fixture(scope="module")
def holdout_data(sample_machine):
    return load_dataset(str(sample_machine.holdout_data))


@pytest.fixture(scope="module")
def audit(bundle, holdout_data):
    return audit_bundle(bundle, holdout_data, SETTINGS, ignore_progress)


def test_attack_fragile_model_reports_sensors_and_perturbation_size(
    sample_machine, run_fogward, tmp_path
):
    process = run_fogward(
        "attack",
        sample_machine.bundle,
        sample_machine.holdout_data,
        "--json",
        "--fail-above",
        0.5,
        cwd=tmp_path,
    )
    assert process.returncode == 1, process.stderr
    audit_result = json.loads(process.stdout)
    first, second, last = audit_result["sensors"]
    assert {first["name"], second["name"]} == {FRAGILE, "idle"}
    # Half the distance between the classes.
    assert first["typical_sd"] * first["sd"] == pytest.approx(0.15, abs=0.03)
    assert (last["name"], last["least"]) == ("sturdy", None)
    assert audit_result["success"]["of"] == 200
    html = (tmp_path / audit_result["report"]).read_text()
    assert "&lt;b&gt;[/x]fragile" in html
    assert "<b>" not in html


def test_minimal_perturbation_passes_guard_and_smaller_one_fails(bundle, holdout_data, audit):
    minimal = audit.sensors[0].minimal_perturbation
    start, sensor = minimal.window // 40 * 40, bundle.channels.index(minimal.sensor)
    for scale, expected in ((1.001, minimal.predicted_class), (0.8, minimal.true_class)):
        batch, index = holdout_data.x[start : start + 40].copy(), minimal.window - start
        batch[index, sensor] += scale * minimal.size * (1 if minimal.direction == "raise" else -1)
        (prediction,) = Guard(bundle).answer([batch])
        assert bundle.classes[prediction.probabilities[index].argmax()] == expected
        if expected == minimal.predicted_class:
            assert prediction.classes[index] >= 0
            assert prediction.status[index] != Status.UNTRUSTED


def test_serialize_result_uses_published_keys(audit):
    document = serialize_result(
        HardeningResult(HardeningVerdict.HELPED, True, 0.02, [], audit, audit, [])
    )
    before = document["before"]
    sensor = before["sensors"][0]
    parts = document, before, before["success"], sensor, sensor["least"], before["classes"][0]
    assert [" ".join(part) for part in parts] == [
        "verdict adopted most_cost pipelines before after notes",
        "strength_sd limit_sd clean_accuracy missed_faults success held hides_fault all_sensors "
        "unguarded success_at_limit curve sensors classes notes",
        "count of value low high",
        "name sd success held hides_fault success_at_limit least typical_sd usual_move",
        "window sensor move size_sd size truth answer",
        "name success usual_answer",
    ]


@pytest.mark.parametrize(
    ("count", "total", "expected"),
    [(0, 0, (0, 1)), (0, 10, (0, 0.2775)), (8, 10, (0.4902, 0.9433))],
)
def test_proportion_has_wilson_interval(count, total, expected):
    proportion = Proportion.from_mask(np.arange(total) < count)
    assert (proportion.low, proportion.high) == expected


def test_audit_flagged_prediction_is_not_a_success(audit):
    assert audit.unguarded.value == 1
    assert max(audit.batch_wide_success.count, audit.success.count) < audit.unguarded.count


def test_audit_training_windows_are_excluded(sample_machine, bundle, holdout_data):
    training_data = load_dataset(str(sample_machine.training_data))
    assert AttackDataset.from_dataset(bundle, holdout_data).unseen.all()
    assert np.array_equal(
        AttackDataset.from_dataset(bundle, training_data).unseen, bundle.reference.unseen
    )
    audit_result = audit_bundle(bundle, training_data, SETTINGS, ignore_progress)
    assert audit_result.clean_accuracy.total == bundle.reference.unseen.sum()


def test_audit_matches_classes_by_name_and_accepts_unlabelled_data(bundle, holdout_data, audit):
    swapped = replace(holdout_data, y=1 - holdout_data.y, classes=holdout_data.classes[::-1])
    assert audit_bundle(bundle, swapped, SETTINGS, ignore_progress).sensors == audit.sensors
    unlabelled = audit_bundle(bundle, replace(holdout_data, y=None), SETTINGS, ignore_progress)
    assert any("no labels" in note for note in unlabelled.notes)
    with pytest.raises(InputError, match="Check --label"):
        AttackDataset.from_dataset(bundle, replace(holdout_data, classes=("x", "y")))
    with pytest.raises(InputError, match="nothing to attack"):
        audit_bundle(
            bundle, replace(holdout_data, x=holdout_data.x + 100), SETTINGS, ignore_progress
        )


def test_evasion_hazard_perturbs_only_its_channels_within_size(bundle, holdout_data):
    rng, x = np.random.default_rng(0), holdout_data.x[:40]
    hazard = EvasionHazard.from_level(1, bundle, rng)
    perturbed = hazard(x, rng)
    max_delta_sd = np.abs(perturbed - x).max((0, 2)) / hazard.threat.sd
    assert np.flatnonzero(max_delta_sd).tolist() == list(hazard.channels) != [1]
    assert max_delta_sd.max() <= 0.5 + 1e-6
    assert np.mean(bundle.bare(perturbed).argmax(1) != holdout_data.y[:40]) > 0.1


def test_harden_lowers_success_rate_and_bundle_runs_on_base_install(
    sample_machine, holdout_data, tmp_path
):
    output_directory = tmp_path / "hardened"
    arguments = (
        sample_machine.bundle,
        sample_machine.holdout_data,
        "--out",
        output_directory,
        "--report",
        tmp_path / "page.html",
        "--json",
    )
    process = CliRunner().invoke(app, ["harden", *map(str, arguments)], catch_exceptions=False)
    assert process.exit_code == 0, process.stderr
    result = json.loads(process.stdout)
    before, after = result["before"], result["after"]
    assert (result["verdict"], result["adopted"]) == ("helped", True)
    assert after["success"]["value"] < before["success"]["value"] / 2
    assert result["pipelines"][-1] == "model.onnx"
    assert (
        sum(path.stat().st_size for path in output_directory.iterdir())
        == result["size_bytes"]
        < 20e6
    )
    is_in_reference = (
        AttackDataset.from_dataset(Bundle.open(output_directory), holdout_data).reference_indices
        >= 0
    )
    assert (
        after["clean_accuracy"]["of"] == before["clean_accuracy"]["of"] == np.sum(~is_in_reference)
    )

    command = [
        sys.executable,
        "-c",
        BASE_INSTALL_SCRIPT,
        "predict",
        output_directory,
        sample_machine.holdout_data,
        "--json",
    ]
    labels = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["labels"]
    assert np.mean(np.array(labels) == np.array(holdout_data.classes)[holdout_data.y]) > 0.97


def test_harden_without_gain_reports_it_and_copies_original(
    bundle, holdout_data, tmp_path, monkeypatch
):
    def copy_unchanged(output_directory, *_):
        shutil.copytree(bundle.directory, output_directory, dirs_exist_ok=True)
        (output_directory / "trace").touch()

    monkeypatch.setattr(bundle_hardening, "write_hardened_bundle", copy_unchanged)
    result = bundle_hardening.harden_bundle(
        bundle, holdout_data, tmp_path, SETTINGS, 0.02, False, ignore_progress
    )
    assert (result.verdict, result.adopted) == (HardeningVerdict.NO_GAIN, False)
    assert {path.name for path in tmp_path.iterdir()} == {
        path.name for path in bundle.directory.iterdir()
    }
    assert (
        report.build_hardening_report("old", "new", result).summary[0] == "Hardening did not help."
    )


def test_harden_imported_class_without_training_windows_raises(
    sample_machine, holdout_data, tmp_path
):
    bundle = Bundle.open(sample_machine.bundle)
    bundle.reference = replace(bundle.reference, y=np.zeros_like(bundle.reference.y))
    with pytest.raises(InputError, match="no training window of 'worn'"):
        bundle_hardening.harden_bundle(
            bundle,
            holdout_data.take(holdout_data.y == 0),
            tmp_path,
            SETTINGS,
            0.02,
            False,
            ignore_progress,
        )


@pytest.mark.parametrize(
    ("correct_count", "success_count", "all_sensors_count", "verdict"),
    [
        (93, 20, 60, HardeningVerdict.HELPED),
        (92, 20, 60, HardeningVerdict.TOO_COSTLY),
        (95, 45, 60, HardeningVerdict.UNPROVEN),
        (99, 50, 60, HardeningVerdict.NO_GAIN),
        (95, 20, 90, HardeningVerdict.NO_GAIN),
    ],
)
def test_evaluate_hardening_returns_expected_verdict(
    audit, correct_count, success_count, all_sensors_count, verdict
):
    def build_audit(*counts):
        clean, single_sensor, all_sensors = (
            Proportion.from_mask(np.arange(100) < count) for count in counts
        )
        return replace(audit, clean_accuracy=clean, success=single_sensor, all_sensors=all_sensors)

    assert (
        bundle_hardening.evaluate_hardening(
            build_audit(95, 50, 60),
            build_audit(correct_count, success_count, all_sensors_count),
            0.02,
        )
        == verdict
    )


def test_evaluate_hardening_more_missed_faults_is_is_critical(audit):
    zero_rate, low_rate = (Proportion.from_mask(np.arange(100) < count) for count in (0, 3))
    before, after = (
        replace(audit, missed_faults=zero_rate),
        replace(audit, missed_faults=low_rate, success=zero_rate),
    )
    assert bundle_hardening.evaluate_hardening(before, after, 0.02) == HardeningVerdict.TOO_COSTLY
    assert bundle_hardening.evaluate_hardening(before, after, 0.05) == HardeningVerdict.HELPED


def test_output_path_that_would_overwrite_user_files_is_rejected(
    sample_machine, audit, run_fogward, tmp_path
):
    process = run_fogward(
        "harden", sample_machine.bundle, sample_machine.holdout_data, "--out", sample_machine.bundle
    )
    assert (process.returncode, "another directory" in process.stderr) == (2, True)
    (user_path := tmp_path / "user.html").write_text("user content")
    for path in (user_path, tmp_path, sample_machine.bundle / "new.html"):
        with pytest.raises(InputError, match="--report"):
            report.validate_report_path(path, sample_machine.bundle)
    report.write_report(user_path, report.build_attack_report("bundle", "data", audit))
    report.validate_report_path(user_path, sample_machine.bundle)
