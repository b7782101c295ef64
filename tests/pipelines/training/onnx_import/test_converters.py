"""Converted and imported scikit-learn and torch models reproduce their Python predictions."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline as make_sampling_pipeline
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC
from torch import nn
from xgboost import XGBClassifier

from fogward import ExportError
from fogward.exporting import sklearn_converter, torch_converter
from pipelines.errors import InputError

ESTIMATORS = {
    "logistic": lambda: make_pipeline(StandardScaler(), PCA(3), LogisticRegression()),
    "forest": lambda: RandomForestClassifier(9, random_state=0),
    "svm": lambda: make_pipeline(StandardScaler(), SVC()),
    "ridge": RidgeClassifier,
    "neighbours": KNeighborsClassifier,
    "bayes": GaussianNB,
    "vote": lambda: VotingClassifier(
        [("a", GaussianNB()), ("b", LogisticRegression())], voting="soft", flatten_transform=False
    ),
    "search": lambda: GridSearchCV(LogisticRegression(), {"C": [1, 2]}, cv=2),
    "sampler": lambda: make_sampling_pipeline(SMOTE(), StandardScaler(), LogisticRegression()),
}


def write_converted_model(tabular_harness, model):
    return tabular_harness.write_model(
        sklearn_converter.convert_estimator(model, tabular_harness.x).onnx
    )


def assert_predictions_match(tabular_harness, imported, model, rows=None):
    rows = tabular_harness.holdout_x[..., 0] if rows is None else rows
    probabilities = tabular_harness.predict(imported, np.asarray(rows, np.float32)[..., None])
    predicted = np.array(imported.data.classes)[probabilities.argmax(1)]
    assert (predicted == model.predict(rows).astype(str)).all()
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(probabilities, model.predict_proba(rows), atol=1e-3)


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize(
    "labels", [("worn", "normal", "loose"), (7, 3, 3)], ids=["strings", "two integers"]
)
def test_converted_estimator_keeps_predictions_and_class_names(tabular_harness, name, labels):
    model = ESTIMATORS[name]().fit(tabular_harness.x[..., 0], np.array(labels)[tabular_harness.y])
    imported = tabular_harness.import_model(
        write_converted_model(tabular_harness, model), tabular_harness.write_reference(labels)
    )
    assert "as declared by the model" in imported.summary_lines[1]
    midpoints = (tabular_harness.holdout_x + tabular_harness.holdout_x[::-1]) / 2
    assert_predictions_match(
        tabular_harness,
        imported,
        model,
        np.concatenate([tabular_harness.holdout_x, midpoints])[..., 0],
    )


@pytest.mark.parametrize("options", [{"zipmap": False}, {"zipmap": False, "raw_scores": True}])
def test_import_double_precision_without_zipmap_matches_model(tabular_harness, options):
    rows = tabular_harness.x[..., 0].astype(float)
    model = LogisticRegression(max_iter=300).fit(rows, tabular_harness.classes[tabular_harness.y])
    graph = to_onnx(model, rows, options=options).SerializeToString()
    assert_predictions_match(
        tabular_harness, tabular_harness.import_model(tabular_harness.write_model(graph)), model
    )


def test_xgboost_integer_classes_get_reference_names(tabular_harness):
    frame = pd.DataFrame(tabular_harness.x[..., 0], columns=list("abcd"))
    model = XGBClassifier(n_estimators=5, n_jobs=1).fit(frame, tabular_harness.y)
    imported = tabular_harness.import_model(write_converted_model(tabular_harness, model))
    assert model.get_booster().feature_names == list("abcd")
    assert imported.data.classes == tuple(tabular_harness.classes)
    expected = model.predict_proba(tabular_harness.holdout_x[..., 0])
    np.testing.assert_allclose(tabular_harness.predict(imported), expected, atol=1e-4)


def test_mixed_precision_preserves_tree_threshold_comparisons(tabular_harness):
    # After rounding, a value that a tree's bootstrap sample lacks lies exactly on a threshold.
    tabular_harness.x = (tabular_harness.x * 4).round()
    rows, y = (
        tabular_harness.x[..., 0].astype(float),
        np.random.default_rng(0).permutation(tabular_harness.y),
    )
    model = make_pipeline(StandardScaler(), RandomForestClassifier(5, random_state=0)).fit(rows, y)
    max_errors = {}
    for precision in ("single", "mixed"):
        graph = tabular_harness.write_model(
            sklearn_converter.convert_estimator(model, tabular_harness.x, precision).onnx
        )
        imported = tabular_harness.import_model(
            graph, tabular_harness.write_reference([0, 1, 2]), anyway=True
        )
        max_errors[precision] = np.abs(
            tabular_harness.predict(imported, tabular_harness.x) - model.predict_proba(rows)
        ).max()
    assert max_errors[sklearn_converter.list_precisions(model)[0]] < 1e-6 < max_errors["single"]


def fit_by_column_name(tabular_harness, names):
    frame = pd.DataFrame(tabular_harness.x[..., 0], columns=names)
    nested = make_column_transformer((StandardScaler(), pd.Index(names[:2])))
    scaling = make_column_transformer((nested, names[:2]), remainder="passthrough")
    model = make_pipeline(scaling, LogisticRegression()).fit(
        frame, tabular_harness.classes[tabular_harness.y]
    )
    return model, model.predict_proba(frame)


@pytest.mark.parametrize(
    "names",
    [
        ["oil temp (C)", "rpm [1/min]", "温度", "1st stage"],
        ["oil temp (C)", "oil temp [C]", "oil temp _C_", "oil_temp__C_"],
        ["label", "probabilities", "variable", "output_label"],
        ["fogward_column_1", "fogward_column_0", "X", "merged_columns"],
    ],
    ids=["punctuation", "equal once sanitized", "names of outputs", "names of aliases"],
)
def test_any_column_name_is_exported(tabular_harness, names):
    model, expected = fit_by_column_name(tabular_harness, names)
    reference = tabular_harness.write_reference(x=tabular_harness.x[:, ::-1], channels=names[::-1])
    imported = tabular_harness.import_model(
        write_converted_model(tabular_harness, model),
        reference,
        channels=sklearn_converter.get_column_names(model),
    )
    np.testing.assert_allclose(
        tabular_harness.predict(imported, tabular_harness.x[:, ::-1]), expected, atol=1e-4
    )
    assert model[0].transformers_[0][2] == names[:2]


@pytest.mark.parametrize(
    ("input_names", "channels"),
    [
        (["oil_temp__C_", "RPM", "_1st", "spare"], ["oil temp (C)", "rpm", "1st", "spare"]),
        (["a b", "a_b", "a-b", "A B"], ["a b", "a_b", "a-b", "A B"]),
    ],
)
def test_per_column_inputs_are_matched_by_name(tabular_harness, input_names, channels):
    model, expected = fit_by_column_name(tabular_harness, input_names)
    graph = to_onnx(model, pd.DataFrame(tabular_harness.x[:1, :, 0], columns=input_names))
    reference = tabular_harness.write_reference(
        x=tabular_harness.x[:, ::-1], channels=channels[::-1]
    )
    imported = tabular_harness.import_model(
        tabular_harness.write_model(graph.SerializeToString()), reference
    )
    np.testing.assert_allclose(
        tabular_harness.predict(imported, tabular_harness.x[:, ::-1]), expected, atol=1e-4
    )


@pytest.mark.parametrize(
    ("input_names", "channels"),
    [
        (["a_b", "c", "d", "e"], ["a b", "a-b", "c", "d"]),
        (["a_b", "a-b", "c", "d"], ["a b", "c", "d", "e"]),
    ],
)
def test_ambiguous_input_name_is_rejected(tabular_harness, input_names, channels):
    model, _ = fit_by_column_name(tabular_harness, input_names)
    graph = to_onnx(model, pd.DataFrame(tabular_harness.x[:1, :, 0], columns=input_names))
    with pytest.raises(InputError, match=r"no single channel.*'a_b'.*--channels"):
        tabular_harness.import_model(
            tabular_harness.write_model(graph.SerializeToString()),
            tabular_harness.write_reference(channels=channels),
        )


def test_pipeline_with_imputer_receives_missing_values(tabular_harness):
    model = make_pipeline(SimpleImputer(strategy="constant", fill_value=24), LogisticRegression())
    model.fit(tabular_harness.x[..., 0], tabular_harness.classes[tabular_harness.y])
    rows = tabular_harness.holdout_x[..., 0].copy()
    rows[::2, 0] = np.nan
    assert_predictions_match(
        tabular_harness,
        tabular_harness.import_model(write_converted_model(tabular_harness, model)),
        model,
        rows,
    )


def test_class_names_missing_from_reference_raise(tabular_harness):
    model = GaussianNB().fit(
        tabular_harness.x[..., 0], np.array(["W", "N", "L"])[tabular_harness.y]
    )
    with pytest.raises(InputError, match=r"'L', 'N', 'W'.*--classes"):
        tabular_harness.import_model(write_converted_model(tabular_harness, model))


def test_import_regression_model_raises(tabular_harness):
    model = LinearRegression().fit(tabular_harness.x[..., 0], tabular_harness.y == 0)
    graph = to_onnx(model, tabular_harness.x[:1, :, 0]).SerializeToString()
    with pytest.raises(InputError, match="regression"):
        tabular_harness.import_model(
            tabular_harness.write_model(graph), tabular_harness.write_reference([1, 0, 0])
        )


def test_unconvertible_step_error_names_step(tabular_harness):
    model = make_pipeline(StandardScaler(), FunctionTransformer(np.tanh), LogisticRegression())
    with pytest.raises(ExportError, match=r"step 'functiontransformer' \(FunctionTransformer\)"):
        write_converted_model(
            tabular_harness, model.fit(tabular_harness.x[..., 0], tabular_harness.y)
        )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.drop = nn.LSTM(3, 4, batch_first=True), nn.Dropout(0.5)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.drop(self.lstm(x - 21)[0][:, -1])) + x.mean(1), x


def test_recurrent_module_exports_in_eval_mode_and_keeps_training_flags(harness):
    module = Recurrent()
    module.head.eval()
    with pytest.raises(ExportError, match=r"returns a tuple.*output="):
        torch_converter.convert_module(module, harness.x.swapaxes(1, 2), None)
    graph = torch_converter.convert_module(module, harness.x.swapaxes(1, 2), 0).onnx
    assert (module.training, module.drop.training, module.head.training) == (True, True, False)
    expected = module.eval()(torch.tensor(harness.holdout_x).transpose(1, 2))[0].softmax(1).detach()
    np.testing.assert_allclose(
        harness.predict(harness.import_model(harness.write_model(graph))), expected, atol=1e-5
    )


@pytest.mark.parametrize("transform", [partial(torch.compile, backend="eager"), nn.Module.double])
def test_compiled_or_double_module_is_exported(harness, transform):
    module = nn.Sequential(nn.Conv1d(3, 3, 8), nn.Flatten())
    expected = module(torch.tensor(harness.holdout_x)).softmax(1).detach()
    graph = harness.write_model(
        torch_converter.convert_module(transform(module), harness.x, None).onnx
    )
    imported = harness.import_model(graph, harness.write_reference([0, 1, 2]), anyway=True)
    np.testing.assert_allclose(harness.predict(imported), expected, atol=1e-4)


class FixedBatch(nn.Module):
    def forward(self, x):
        return (x - 21).mean(2) + torch.ones(len(x), 3)


def test_module_that_fixes_its_batch_size_predicts_any_batch(harness):
    imported = harness.import_model(
        harness.write_model(
            torch_converter.convert_module(FixedBatch(), harness.x, None, sample_size=1).onnx
        )
    )
    expected = FixedBatch()(torch.tensor(harness.holdout_x)).softmax(1)
    np.testing.assert_allclose(harness.predict(imported), expected, atol=1e-5)


class Spectral(nn.Module):
    def forward(self, x):
        return torch.fft.rfft(x - 20).abs()[..., 0]


def test_module_with_fft_is_exported(harness):
    imported = harness.import_model(
        harness.write_model(torch_converter.convert_module(Spectral(), harness.x, None).onnx)
    )
    expected = Spectral()(torch.tensor(harness.holdout_x)).softmax(1)
    np.testing.assert_allclose(harness.predict(imported), expected, atol=1e-4)


class Branching(nn.Module):
    def forward(self, x):
        if x.max() > 100:
            return -x.mean(2)
        return x.mean(2)


def test_data_dependent_branch_error_names_source_line(harness):
    with pytest.raises(ExportError, match=r"`if x.max\(\) > 100:` at .*test_converters.py"):
        torch_converter.convert_module(Branching(), harness.x, None)
