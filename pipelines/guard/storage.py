"""Converts nested dataclasses of arrays to and from the flat arrays of an npz file."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin


def flatten_arrays(value: Any, path: str = "") -> dict[str, Any]:
    """Return the arrays in `value` by their dotted paths. Fields that are None are left out."""
    if is_dataclass(value):
        items = [(field.name, getattr(value, field.name)) for field in fields(value)]
    elif isinstance(value, Mapping):
        items = list(value.items())
    else:
        return {} if value is None else {path.removesuffix("."): value}
    return {
        key: array
        for name, item in items
        for key, array in flatten_arrays(item, f"{path}{name}.").items()
    }


def unflatten_arrays(value_type: Any, arrays: Mapping[str, Any]) -> Any:
    """Return the `value_type` that `flatten_arrays` gave `arrays` for. Mappings have int keys."""
    tree: dict[str, Any] = {}
    for path, array in arrays.items():
        *parents, name = path.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = array
    return _build_value(value_type, tree)


def _build_value(value_type: Any, node: Any) -> Any:
    origin, arguments = get_origin(value_type) or value_type, get_args(value_type)
    if origin is UnionType and NoneType in arguments:
        return None if node is None else _build_value(arguments[0], node)
    if origin is Mapping:
        return {int(key): _build_value(arguments[1], item) for key, item in node.items()}
    if not is_dataclass(origin):
        return node[()]
    return value_type(
        *(
            _build_value(
                arguments[0] if isinstance(field.type, TypeVar) else field.type,
                node.get(field.name),
            )
            for field in fields(origin)
        )
    )
