"""Converts a file's offset from spool format 1, which counted windows, to a count of rows.

That needs the file's rows, so it happens when the file is first read after an upgrade.
"""

import math
from itertools import accumulate

import numpy as np
from xxhash import xxh3_64_intdigest

from fognode.sources.file_offsets import WindowOffset
from fognode.sources.file_stream import FileStream, WindowCut
from fognode.sources.row_history import Keys
from pipelines.data.file_rows import FileRows


def count_processed_rows(
    offset: WindowOffset, rows: FileRows, keys: Keys, steps: int, has_grown: bool
) -> int:
    """Return how many leading `rows` precede the end of the windows that `offset` covers."""
    if not offset.window_count:
        return 0
    cut = WindowCut(FileStream(), rows, keys, ~rows.is_duplicate, steps, is_final=True)
    window_ticks = cut.window_ticks[: offset.window_count]
    end_tick = None if math.isnan(offset.end_time_s) else round(offset.end_time_s * 1e6)
    if len(window_ticks) == offset.window_count:
        order = np.argsort(window_ticks[:, 0] * rows.has_dates, kind="stable")
        windows = cut.extract_windows()[order]
        *_, checksum_without_last, checksum = accumulate(
            windows, lambda seed, window: xxh3_64_intdigest(window.data, seed), initial=0
        )
        # The last row of a growing file may have been incomplete.
        has_same_values = checksum == offset.checksum or (
            has_grown
            and checksum_without_last == offset.checksum_without_last
            and (offset.window_count > 1 or end_tick is not None)
        )
        if has_same_values and (
            end_tick is None or abs(window_ticks[order[-1], -1] - end_tick) < 2
        ):
            return cut.get_last_window_index(offset.window_count) + 1
    # A rolling export has lost its first rows, so only timestamps can align it.
    if end_tick is None or not rows.has_dates or not len(keys) or rows.ticks[0] > end_tick + 1:
        return 0
    is_later = rows.ticks > end_tick + 1
    if is_later.any():
        return int(np.argmax(is_later))
    return len(keys) if abs(rows.ticks.max() - end_tick) < 2 else 0
