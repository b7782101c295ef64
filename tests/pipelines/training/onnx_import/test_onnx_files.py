"""Each form of ONNX file reproduces the model's predictions, or raises an error with a fix."""

import numpy as np
import onnx
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pipelines.errors import InputError
from pipelines.training.onnx_import import onnx_model


def compute_logits(x):
    """Return three logits per window of `x`, which has the shape (windows, channels, steps)."""
    return x.mean(2)[:, :3] - 21


def compute_expected_probabilities(harness):
    return compute_logits(torch.tensor(harness.holdout_x)).softmax(1).numpy()


INPUTS = {
    "channels first": (compute_logits, (3, 8)),
    "steps first": (lambda x: compute_logits(x.transpose(1, 2)), (8, 3)),
    "flat, channels first": (lambda x: compute_logits(x.reshape(-1, 3, 8)), (24,)),
    "flat, steps first": (lambda x: compute_logits(x.reshape(-1, 8, 3).transpose(1, 2)), (24,)),
    "an image": (lambda x: compute_logits(x[:, 0]), (1, 3, 8)),
    "one pixel high": (lambda x: compute_logits(x[:, :, 0]), (3, 1, 8)),
    "an image, channels last": (lambda x: compute_logits(x[..., 0].transpose(1, 2)), (8, 3, 1)),
}


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize(("batch", "dtype"), [(None, torch.float32), (1, torch.float64)])
def test_import_any_input_layout_matches_model(harness, name, batch, dtype):
    imported = harness.import_model(harness.save_function(*INPUTS[name], batch, dtype))
    np.testing.assert_allclose(
        harness.predict(imported), compute_expected_probabilities(harness), atol=1e-5
    )
    assert imported.data.classes == tuple(harness.classes)
    assert imported.data.classes[imported.data.healthy] == "normal"
    assert (imported.data.y == harness.y).all()


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("opset", [8, 11, 20])
def test_import_fixed_batch_size_predicts_any_batch(harness, batch, opset):
    graph = onnx.parser.parse_model(f"""
        <ir_version: 4, opset_import: ["": {opset}]>
        model (float[{batch}, 3, 8] x) => (float[{batch}, 3] scores)
        <int64[3] shape = {{{batch}, 3, -1}}, int64[2] flat = {{{batch}, 3}},
         float level = {{21}}> {{
            windows = Reshape(x, shape)
            pooled = GlobalAveragePool(windows)
            means = Reshape(pooled, flat)
            scores = Sub(means, level)
        }}
    """)
    model = harness.write_model(graph.SerializeToString())
    np.testing.assert_allclose(
        harness.predict(harness.import_model(model)),
        compute_expected_probabilities(harness),
        atol=1e-5,
    )


def test_import_batch_dependent_model_runs_per_window(harness):
    model = harness.save_function(lambda x: compute_logits(x) + compute_logits(x).mean(0), (3, 8))
    expected = (2 * compute_logits(torch.tensor(harness.holdout_x))).softmax(1)
    np.testing.assert_allclose(harness.predict(harness.import_model(model)), expected, atol=1e-5)


@pytest.mark.parametrize(
    "output_transform",
    [
        lambda scores: scores.softmax(1),
        lambda scores: scores.log_softmax(1),
        lambda scores: scores[:, None],
        lambda scores: (scores.argmax(1), scores.softmax(1), scores),
    ],
    ids=["probabilities", "log probabilities", "an extra axis", "three outputs that agree"],
)
def test_import_any_output_form_matches_model(harness, output_transform):
    imported = harness.import_model(
        harness.save_function(lambda x: output_transform(compute_logits(x)), (3, 8))
    )
    np.testing.assert_allclose(
        harness.predict(imported), compute_expected_probabilities(harness), atol=1e-5
    )


@pytest.mark.parametrize(
    "output_transform",
    [lambda scores: scores, lambda scores: scores.sigmoid(), lambda scores: scores.sigmoid()[:, 0]],
)
def test_import_single_score_belongs_to_second_class(harness, output_transform):
    model = harness.save_function(lambda x: output_transform(compute_logits(x)[:, :1]), (3, 8))
    imported = harness.import_model(model, harness.write_reference(["broken", "ok", "ok"]))
    assert imported.data.classes == ("ok", "broken")
    expected = compute_logits(torch.tensor(harness.holdout_x))[:, 0].sigmoid()
    np.testing.assert_allclose(
        harness.predict(imported), np.stack([1 - expected, expected], 1), atol=1e-5
    )


def test_import_conflicting_outputs_requires_output_option(harness):
    model = harness.save_function(
        lambda x: (x[:, 0], compute_logits(x)), (3, 8), output_names=("inner", "classes")
    )
    with pytest.raises(InputError, match=r"'inner', 'classes'.*--output"):
        harness.import_model(model)
    imported = harness.import_model(model, output="classes")
    np.testing.assert_allclose(
        harness.predict(imported), compute_expected_probabilities(harness), atol=1e-5
    )


def test_import_square_input_infers_layout_from_labels_or_raises(square_harness):
    model = square_harness.save_function(lambda x: compute_logits(x.transpose(1, 2)), (3, 3))
    imported = square_harness.import_model(model)
    assert "steps-first. The labels determine the layout" in imported.summary_lines[0]
    np.testing.assert_allclose(
        square_harness.predict(imported), compute_expected_probabilities(square_harness), atol=1e-5
    )

    healthy = square_harness.write_reference(None, square_harness.y == 1)
    with pytest.raises(InputError, match="--input-layout"):
        square_harness.import_model(model, healthy, classes=square_harness.classes.tolist())
    imported = square_harness.import_model(
        model, healthy, classes=square_harness.classes.tolist(), input_layout="steps-first"
    )
    np.testing.assert_allclose(
        square_harness.predict(imported), compute_expected_probabilities(square_harness), atol=1e-5
    )
    assert imported.data.classes[imported.data.healthy] == "normal"


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.permutations(range(3)))
def test_import_any_class_order_is_inferred(harness, order):
    imported = harness.import_model(
        harness.save_function(lambda x: compute_logits(x)[:, order], (3, 8))
    )
    predicted = np.array(imported.data.classes)[harness.predict(imported, harness.x).argmax(1)]
    assert (predicted == harness.classes[harness.y]).all()
    assert "as inferred from the labels" in imported.summary_lines[1]


def test_import_wrong_class_order_error_suggests_correct_order(harness):
    model = harness.save_function(compute_logits, (3, 8))
    with pytest.raises(InputError, match="--classes worn,normal,loose"):
        harness.import_model(model, classes=["loose", "normal", "worn"])
    with pytest.raises(InputError, match="--classes 1,2,0"):
        harness.import_model(model, harness.write_reference([1, 2, 0]))


def test_import_ambiguous_class_order_requires_classes_option(harness):
    model = harness.save_function(lambda x: compute_logits(x) * torch.tensor([0, 1, 0]), (3, 8))
    with pytest.raises(InputError, match=r"do not determine the order.*--classes"):
        harness.import_model(model)


def test_import_chance_level_model_raises_unless_forced(harness):
    model = harness.save_function(lambda x: x.mean(2) * torch.tensor([3, 2, 1]), (3, 8))
    with pytest.raises(InputError, match=r"at chance level.*preprocessing"):
        harness.import_model(model, harness.write_reference([0, 1, 2]))
    assert harness.import_model(
        model, harness.write_reference([0, 1, 2]), anyway=True
    ).data.classes == ("0", "1", "2")


def test_import_unlabelled_reference_with_faults_raises(harness):
    with pytest.raises(InputError, match=r"only 33%.*--label"):
        harness.import_model(
            harness.save_function(compute_logits, (3, 8)),
            harness.write_reference(None),
            classes=harness.classes.tolist(),
        )


def test_import_reference_without_healthy_class_raises(harness):
    faults = harness.write_reference(rows=harness.y != 1)
    with pytest.raises(InputError, match="no window of 'normal'"):
        harness.import_model(
            harness.save_function(compute_logits, (3, 8)), faults, classes=harness.classes.tolist()
        )


def test_import_channels_option_selects_by_name_in_input_order(tabular_harness):
    reference = tabular_harness.write_reference(
        x=tabular_harness.x[:, ::-1], channels=["spare", "c", "b", "a"]
    )
    model = tabular_harness.save_function(lambda x: x - 21, (3,))
    with pytest.raises(InputError, match=r"\(any, 3\).*4 channel.*--channels"):
        tabular_harness.import_model(model, reference)
    imported = tabular_harness.import_model(model, reference, channels=["A", "b", "c"])
    assert imported.data.channels == ("c", "b", "a")
    probabilities = tabular_harness.predict(imported, tabular_harness.holdout_x[:, [2, 1, 0]])
    np.testing.assert_allclose(
        probabilities, compute_expected_probabilities(tabular_harness), atol=1e-5
    )


def test_import_external_weights_are_inlined(harness):
    weights = torch.eye(3)
    path = harness.save_function(lambda x: compute_logits(x) @ weights, (3, 8))
    options = {"location": "weights.bin", "size_threshold": 36, "convert_attribute": True}
    onnx.save(onnx.load(path), path, save_as_external_data=True, **options)
    imported = harness.import_model(path)
    (harness.directory / "weights.bin").unlink()
    np.testing.assert_allclose(
        harness.predict(imported), compute_expected_probabilities(harness), atol=1e-5
    )
    with pytest.raises(InputError, match=r"weights.bin.*next to the model"):
        harness.import_model(path)


def test_import_wrapped_graph_again_matches_model(harness):
    first_import = harness.import_model(
        harness.save_function(lambda x: compute_logits(x.reshape(1, 3, -1)), (3, 8), 1)
    )
    second_import = harness.import_model(harness.write_model(first_import.pipeline.model.onnx))
    np.testing.assert_allclose(
        harness.predict(second_import), compute_expected_probabilities(harness), atol=1e-5
    )


@pytest.mark.parametrize(
    ("forward", "shape", "dtype", "message"),
    [
        (compute_logits, (3, 16), torch.float32, "--window 16"),
        (lambda x: compute_logits(x).argmax(1), (3, 8), torch.float32, "before any argmax"),
        (lambda x: compute_logits(x).log(), (3, 8), torch.float32, "NaN or infinite"),
        (
            lambda x: compute_logits(x) + torch.rand_like(compute_logits(x)),
            (3, 8),
            torch.float32,
            "randomness",
        ),
    ],
)
def test_import_unusable_model_reports_cause(harness, forward, shape, dtype, message):
    with pytest.raises(InputError, match=message):
        harness.import_model(harness.save_function(forward, shape, dtype=dtype))


def test_import_unknown_operator_error_names_operator(harness):
    model = onnx.load(harness.save_function(compute_logits, (3, 8)))
    model.graph.node[-1].op_type, model.graph.node[-1].domain = "Secret", "acme"
    model.opset_import.append(onnx.helper.make_opsetid("acme", 1))
    with pytest.raises(InputError, match=r"Secret.*standard operators"):
        harness.import_model(harness.write_model(model.SerializeToString()))


@pytest.mark.parametrize("content", [b"", b"\x80\x04pickle", b"PK\x03\x04torch", b"a,b\n1,2\n"])
def test_import_non_onnx_file_error_suggests_export(harness, content):
    with pytest.raises(InputError, match=r"not an ONNX model.*fogward\.export"):
        harness.import_model(harness.write_model(content))


def test_import_oversized_model_raises_before_reading(harness):
    with harness.write_model(b"").open("wb") as file:
        file.truncate(2 * onnx_model.MAX_MODEL_BYTES)
    with pytest.raises(InputError, match="512 MiB, and the limit is 256"):
        harness.import_model(harness.directory / "model.onnx")
