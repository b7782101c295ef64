"""Passes a large value to the constructor of an actor that Ray may restart.

Ray moves an argument of over 100 kB to its object store, frees it after the first start, and then
cannot restart the actor. Smaller arguments stay in the actor's record, up to 10 MB in all.
"""

import pickle
from collections.abc import Iterable
from typing import Any

_PART_BYTES = 64 << 10


def split_into_arguments(value: object) -> list[bytes]:
    content = pickle.dumps(value)
    return [content[start : start + _PART_BYTES] for start in range(0, len(content), _PART_BYTES)]


def join_arguments(parts: Iterable[bytes]) -> Any:
    return pickle.loads(b"".join(parts))
