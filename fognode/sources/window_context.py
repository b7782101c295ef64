"""Keeps a source's latest windows, which the guard receives as the context of the next task.

They are stored in the spool as a ring buffer, so a commit writes only the new windows.
"""

import numpy as np
from xxhash import xxh3_64_digest

from fognode.sources.spool import Offsets, Spool
from fognode.wire.limits import MAX_TENSOR_BYTES
from fognode.wire.tensors import VALUE_DTYPE, from_blob
from pipelines.arrays import Windows
from pipelines.bundle import BundleManifest
from pipelines.guard.answer import CONTEXT_WINDOWS

_MAX_SPOOL_FRACTION = 0.1


class WindowContext:
    def __init__(self, spool: Spool, role: str, manifest: BundleManifest) -> None:
        """Load the stored windows, unless they have other channels or steps than `manifest`."""
        shape = len(manifest.channels), manifest.steps
        max_bytes = min(MAX_TENSOR_BYTES, _MAX_SPOOL_FRACTION * spool.megabytes * 1e6)
        window_bytes = VALUE_DTYPE.itemsize * shape[0] * shape[1]
        self._capacity = int(np.clip(max_bytes // window_bytes, 1, CONTEXT_WINDOWS))
        self._key_prefix = f"{role}/context/"
        self._signature = xxh3_64_digest(repr((list(manifest.channels), manifest.steps)).encode())
        # A record is an 8-byte window index, the 8-byte signature, and the values.
        stored_records = spool.get_offsets_with_prefix(self._key_prefix)
        records = sorted(
            record for record in stored_records.values() if record[8:16] == self._signature
        )
        self._window_count = self._collected_count = (
            int.from_bytes(records[-1][:8]) + 1 if records else 0
        )
        values = b"".join(record[16:] for record in records[-self._capacity :])
        self.windows: Windows = from_blob(values, (-1, *shape))
        """Oldest first. The array is replaced, never modified."""

    def add_windows(self, windows: Windows) -> None:
        latest_windows = np.concatenate([self.windows, windows[-self._capacity :]])
        self.windows = latest_windows[-self._capacity :]
        self._window_count += len(windows)

    def collect_offsets(self) -> Offsets:
        """Return the records of the windows that were added since the last call."""
        first_index = max(self._collected_count, self._window_count - len(self.windows))
        self._collected_count = self._window_count
        return {
            f"{self._key_prefix}{index % self._capacity}": index.to_bytes(8)
            + self._signature
            + self.windows[index - self._window_count].astype(VALUE_DTYPE).tobytes()
            for index in range(first_index, self._window_count)
        }
