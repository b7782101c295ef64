"""Streamed rows and tag samples produce the same windows as a file of the same data."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from pydantic import ValidationError

from fognode.sources.config import SourceConfig
from pipelines.data.dataset import ReadOptions
from pipelines.data.dataset_builder import RawRecords, build_dataset
from pipelines.data.row_assembler import RowAssembler
from pipelines.data.stream_windowing import RowBatch, StreamWindower
from pipelines.data.tag_samples import TagSamples


@given(st.integers(0, 2**32), st.integers(2, 12), st.lists(st.integers(1, 299), max_size=40))
def test_stream_windower_with_any_chunking_matches_file_windows(seed, steps, split_indices):
    rng = np.random.default_rng(seed)
    x, intervals_us = rng.normal(size=(300, 2)), rng.integers(900, 1100, 300)
    intervals_us[rng.integers(20, 300, 4)] *= 5
    time_us = intervals_us.cumsum()
    records = RawRecords(x, ("a", "b"), ReadOptions(window=steps), time=time_us.astype("M8[us]"))
    windower = StreamWindower(steps, 0)
    chunks = np.split(np.arange(300), sorted(set(split_indices)))
    window_batches = [
        windower.add_rows(RowBatch.from_values(x[rows], time_us[rows])) for rows in chunks
    ]
    windows = np.concatenate([window_batch.x for window_batch in window_batches if window_batch])
    assert_array_equal(windows, build_dataset(records, "", ("a", "b")).x)


def test_row_assembler_with_slow_dead_and_on_change_tags_matches_export(harness, frame):
    long_table = frame.melt("timestamp", var_name="tag", ignore_index=False).sort_index(
        kind="stable"
    )
    slow_then_dead = (
        (long_table.tag == "pressure") & (long_table.index % 4 == 0) & (long_table.index < 60)
    )
    on_change = (long_table.tag == "flow") & long_table.index.isin([0, 3, 17, 18, 40])
    long_table = long_table[(long_table.tag == "temp") | slow_then_dead | on_change]
    row_batches, state = [], None
    for timestamp, tag, value in long_table.itertuples(index=False):
        assembler = RowAssembler(3, 1.0, False, 30)  # Simulates a restart after each message.
        if state:
            assembler.restore_state(json.loads(state), 0)
        channel_mask = np.array(["temp", "pressure", "flow"]) == tag
        time_us = np.array([pd.Timestamp(timestamp).value // 1000])
        assembler.add_samples(
            TagSamples(np.where(channel_mask, value, np.nan)[None], channel_mask, time_us), 0
        )
        row_batches += assembler.pop_completed_rows(0)
        state = json.dumps(assembler.export_state())
    windows = (
        StreamWindower(5, 0)
        .add_rows(RowBatch.from_batches(row_batches + assembler.pop_completed_rows(10)))
        .x
    )
    assert_array_equal(windows, harness.load_file_windows(long_table))
    assert np.isnan(windows[-1, 1]).all()


PLC = {"url": "opc.tcp://plc:4840", "nodes": {"a": "ns=2;s=A"}}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({}, "exactly one of"),
        ({"mqtt": {"url": "broker:1883", "topic": "a"}}, "mqtt://HOST:PORT"),
        ({"mqtt": {"url": "mqtt://me:s3cret@broker", "topic": "a"}}, "remove the credentials"),
        ({"mqtt": {"url": "mqtt://broker", "topic": "a/#/b"}}, "# comes last"),
        ({"mqtt": {"url": "mqtt://broker", "topic": "a", "ca_file": "ca.pem"}}, "mqtts://"),
        ({"opcua": PLC | {"nodes": {"a": "Line1.A"}}}, "not a node id"),
        ({"opcua": PLC | {"user": "me", "password_env": "P"}}, "needs server_certificate"),
        ({"opcua": PLC, "running": "speed>fast"}, "running: needs a number after >"),
        ({"opcua": PLC, "decimal": ","}, "only to a folder"),
    ],
)
def test_invalid_source_config_raises_with_fix_hint(source, cause):
    with pytest.raises(ValidationError, match=cause) as raised:
        SourceConfig(**source)
    assert "s3cret" not in str(raised.value)
