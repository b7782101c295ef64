"""Collects the ONNX nodes that wrap a user's graph."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


@dataclass
class GraphBuilder:
    """The user's opset is kept, so add only operators whose semantics are fixed from opset 9."""

    prefix: str
    nodes: list[onnx.NodeProto] = field(default_factory=list)

    def add_node(
        self, operator: str, *inputs: Any, output_name: str = "", **attributes: Any
    ) -> str:
        """Append a node and return its output's name. A non-string input becomes a constant."""
        names = [
            value
            if isinstance(value, str)
            else self.add_node("Constant", value=numpy_helper.from_array(np.asarray(value)))
            for value in inputs
        ]
        output_name = output_name or f"{self.prefix}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output_name], **attributes))
        return output_name
