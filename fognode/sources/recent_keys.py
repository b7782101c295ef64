"""A bounded set of recently seen keys, for detecting duplicates."""

import itertools

from xxhash import xxh3_64_digest

_CAPACITY = 8192
_KEY_BYTES = 8


class RecentKeys:
    def __init__(self, stored: bytes = b"") -> None:
        """`stored` is a result of `to_bytes`."""
        starts = range(0, len(stored), _KEY_BYTES)
        self._keys = dict.fromkeys(stored[start : start + _KEY_BYTES] for start in starts)

    def add_content(self, content: bytes) -> bool:
        """Add the hash of `content`, and return whether it is new."""
        return self.add_key(xxh3_64_digest(content))

    def add_key(self, key: bytes) -> bool:
        """Add the first 8 bytes of `key`, and return whether they are new."""
        key = key[:_KEY_BYTES]
        is_new = self._keys.pop(key, True) is True
        self._keys[key] = None
        if len(self._keys) > 2 * _CAPACITY:
            self._keys = dict.fromkeys(list(self._keys)[-_CAPACITY:])
        return is_new

    def to_bytes(self, max_count: int) -> bytes:
        """Return the `max_count` most recent keys."""
        return b"".join(reversed(list(itertools.islice(reversed(self._keys), max_count))))
