"""Builds the ONNX graphs of the small torch classifiers from their weights.

`torch.onnx.export` takes over a second for each network, and training exports up to four for each
machine. `check_export` compares every graph that is built here with its torch module.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol, runtime_checkable

import onnx
from torch import nn

from pipelines.training.onnx_export import OPSET

_OPERATORS = {nn.Flatten: "Flatten", nn.ReLU: "Relu", nn.Dropout: "Identity"}


@runtime_checkable
class _OnnxDescribable(Protocol):
    def format_onnx_nodes(self) -> str:
        """Return `forward` in ONNX text syntax, from `x` to `logits`.

        The nodes refer to a `state_dict` entry by its key, with underscores for dots.
        """


def export_network(module: nn.Module, input_shape: Sequence[int]) -> onnx.ModelProto:
    """Return a graph from a batch of `input_shape` arrays to the softmax of `module`'s logits.

    `module` has `format_onnx_nodes`, or is a sequence of linear layers and `_OPERATORS`.
    """
    weights = {
        key.replace(".", "_"): tensor.numpy()
        for key, tensor in module.state_dict().items()
        if tensor.is_floating_point()
    }
    if isinstance(module, _OnnxDescribable):
        nodes = module.format_onnx_nodes()
    else:
        nodes = "\n".join(_format_layers(module))
    model = onnx.parser.parse_model(f"""
        <opset_import: ["": {OPSET}]>
        network (float[windows, {", ".join(map(str, input_shape))}] x) => (float[] probabilities) {{
            {nodes}
            probabilities = Softmax<axis=1>(logits)
        }}
    """)
    model.graph.initializer.extend(
        map(onnx.numpy_helper.from_array, weights.values(), weights, strict=True)
    )
    return model


def _format_layers(module: nn.Module) -> Iterator[str]:
    value = "x"
    for name, layer in module.named_children():
        if isinstance(layer, nn.Linear):
            yield f'layer_{name} = Gemm<transB=1>({value}, "{name}_weight", "{name}_bias")'
        else:
            yield f"layer_{name} = {_OPERATORS[type(layer)]}({value})"
        value = f"layer_{name}"
    yield f"logits = Identity({value})"
