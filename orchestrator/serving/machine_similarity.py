"""Ranks the machines whose data or pipelines can substitute for another's, for the FAIR policy."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from orchestrator.serving.bundle_archive import BundleMetadata, open_archive, read_pipeline_graphs
from pipelines.arrays import Floats

_AGREEMENT_WINDOW_COUNT = 200
MAX_COMPARED_MACHINES = 16
"""Agreement runs inference for each pair, which would take minutes for hundreds of bundles."""
MAX_COMPARED_BUNDLES = 32
"""With more bundles, agreement is computed only for the machines whose policy may use a donor."""

type _LayerKey = tuple[str, int]
"""A pipeline's name, and the number of weights in its last linear layer."""


def rank_similar_machines(
    state_directory: Path, digests: Mapping[str, str], donor_users: Collection[str]
) -> dict[str, tuple[str, ...]]:
    """Return, for each machine, those with its channels, steps and classes, most similar first.

    `digests` has each machine's archived bundle. If the compatible machines share a pipeline that
    ends in a linear layer, similarity is the cosine of that layer's weights, as in the FAIR paper.
    Otherwise it is the fraction of the machine's reference windows on which the two bundles predict
    the same class. Above `MAX_COMPARED_BUNDLES`, only `donor_users` are ranked in that way.
    """
    groups: defaultdict[object, dict[str, str]] = defaultdict(dict)
    for name, digest in digests.items():
        metadata = BundleMetadata.from_archive(state_directory, digest)
        groups[metadata.channels, metadata.steps, metadata.classes][name] = digest
    if len(set(digests.values())) <= MAX_COMPARED_BUNDLES:
        donor_users = digests.keys()
    rankings: dict[str, tuple[str, ...]] = {}
    for group in groups.values():
        rankings |= _rank_by_weights(state_directory, group) or _rank_by_agreement(
            state_directory, group, donor_users
        )
    return rankings


def _rank_by_weights(
    state_directory: Path, digests: Mapping[str, str]
) -> dict[str, tuple[str, ...]] | None:
    """Return the rankings, or None if the bundles have no last linear layer in common."""
    layers: dict[str, dict[_LayerKey, Floats]] = {}
    shared_keys: list[_LayerKey] = []
    for digest in dict.fromkeys(digests.values()):
        own_layers = _extract_last_layers(read_pipeline_graphs(state_directory, digest))
        shared_keys = [key for key in (shared_keys or own_layers) if key in own_layers]
        if not shared_keys:
            return None
        layers[digest] = own_layers
    weights = np.array([each[shared_keys[0]] for each in layers.values()], float)
    norms = np.linalg.norm(weights, axis=1, keepdims=True)
    weights /= np.where(norms, norms, 1)
    row_indices = {digest: index for index, digest in enumerate(layers)}
    rows = [row_indices[digest] for digest in digests.values()]
    cosines = (weights @ weights.T)[np.ix_(rows, rows)]
    names = list(digests)
    return {
        name: tuple(other for other in _sort_by_score(names, scores) if other != name)
        for name, scores in zip(names, cosines, strict=True)
    }


def _rank_by_agreement(
    state_directory: Path, digests: Mapping[str, str], ranked_machines: Collection[str]
) -> dict[str, tuple[str, ...]]:
    """Rank the first `MAX_COMPARED_MACHINES`. Other machines get them in the order of `digests`."""
    first_names = list(digests)[: MAX_COMPARED_MACHINES + 1]
    rankings = {
        name: tuple(other for other in first_names if other != name)[:MAX_COMPARED_MACHINES]
        for name in digests
    }
    machines_by_digest = defaultdict(list)
    for name, candidates in rankings.items():
        if name in ranked_machines and len({digests[other] for other in candidates}) > 1:
            machines_by_digest[digests[name]].append(name)
    if not machines_by_digest:
        return rankings
    with contextlib.ExitStack() as stack:
        donor_bundles = {
            digest: stack.enter_context(open_archive(state_directory, digest))
            for digest in {digests[name] for name in first_names}
        }
        for digest, names in machines_by_digest.items():
            with open_archive(state_directory, digest) as bundle:
                x = bundle.reference.x
                windows = x[:: max(1, len(x) // _AGREEMENT_WINDOW_COUNT)]
                classes = bundle.bare(windows).argmax(1)
            agreements = {
                donor_digest: np.mean(donor_bundle.bare(windows).argmax(1) == classes)
                for donor_digest, donor_bundle in donor_bundles.items()
            }
            for name in names:
                scores = np.array([agreements[digests[other]] for other in rankings[name]])
                rankings[name] = _sort_by_score(rankings[name], scores)
    return rankings


def _sort_by_score(names: Sequence[str], scores: Floats) -> tuple[str, ...]:
    return tuple(names[index] for index in np.argsort(-scores, kind="stable").tolist())


def _extract_last_layers(graphs: Mapping[str, bytes]) -> dict[_LayerKey, Floats]:
    """Return the flattened weights of each last linear layer, by pipeline name and weight count.

    Trees and kernel machines have none.
    """
    last_layers = {}
    for name, serialized_graph in graphs.items():
        graph = onnx.load_from_string(serialized_graph).graph
        # The `tail_` weights are the same in every pipeline: they only calibrate the probabilities.
        weights = {
            tensor.name: tensor
            for tensor in graph.initializer
            if not tensor.name.startswith("tail_")
        }
        layers = []
        for node in graph.node:
            if node.op_type in ("Gemm", "MatMul") and node.input[1] in weights:
                layers.append(onnx.numpy_helper.to_array(weights[node.input[1]]).ravel())
            layers += [
                np.array(attribute.floats)
                for attribute in node.attribute
                if attribute.name == "coefficients"
            ]
        if layers and not any(node.op_type == "Exp" for node in graph.node):
            last_layers[name, layers[-1].size] = layers[-1]
    return last_layers
