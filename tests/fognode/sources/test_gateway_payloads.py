"""Each gateway's payload gives one machine's values, or a problem that names the cause."""

from datetime import UTC, datetime

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pipelines.errors import InputError
from tests.fognode.sources.message_replay import MessageReplay

CHANNELS = ("temp", "flow")
START_S = 1_710_000_000
OWN_ROWS = np.column_stack([60 + np.arange(12) / 4, 30 - np.arange(12) / 2])


def to_iso(time_s):
    return datetime.fromtimestamp(time_s, UTC).strftime("%Y-%m-%dT%H:%M:%S.0000000Z")


def build_kepware(time_s, devices):
    values = [
        {"id": f"Hall.{device}.{name}", "v": value, "q": True, "t": time_s * 1000}
        for device, row in devices.items()
        for name, value in row.items()
    ]
    yield "line", {"timestamp": time_s * 1000 + 35, "values": values}


def build_opc_publisher(time_s, devices):
    yield (
        "line",
        [
            {
                "NodeId": f"nsu=http://hall/ua/;s={device}.{name}",
                "DisplayName": name,
                "Value": {"Value": value, "SourceTimestamp": to_iso(time_s)},
            }
            for device, row in devices.items()
            for name, value in row.items()
        ],
    )


def build_opc_ua_pubsub(time_s, devices):
    messages = [
        {
            "DataSetWriterName": device,
            "SequenceNumber": time_s % 100,
            "Timestamp": to_iso(time_s),
            "Payload": {
                name: {"Value": {"Type": 11, "Body": value}, "StatusCode": {"Code": 0}}
                for name, value in row.items()
            },
        }
        for device, row in devices.items()
    ]
    yield "line", {"MessageId": f"m{time_s}", "PublisherId": "hall", "Messages": messages}


def build_ignition(time_s, devices):
    for device, row in devices.items():
        for name, value in row.items():
            content = {"name": name, "dataType": "Float8", "value": value, "qualityCode": 192}
            yield f"line/{device}/{name}", content | {"timestamp": time_s * 1000}


def build_node_red(time_s, devices):
    for device, row in devices.items():
        for name, value in row.items():
            yield "line", {"topic": f"{device}/{name}", "payload": value, "_msgid": f"{time_s:x}"}


def build_zigbee2mqtt(time_s, devices):
    yield "line/bridge/state", {"state": "online"}
    for device, row in devices.items():
        yield f"line/{device}", row | {"linkquality": 0, "last_seen": to_iso(time_s)}


def build_shelly(time_s, devices):
    for device, row in devices.items():
        yield "line", {"src": device, "method": "NotifyEvent", "params": {"ts": time_s + 0.5}}
        params = {"ts": time_s, "input:0": {"id": 0} | row}
        yield "line", {"src": device, "method": "NotifyStatus", "params": params}


def build_telegraf(time_s, devices):
    metrics = [
        {
            "name": "modbus",
            "tags": {"host": "gw", "cell": device},
            "fields": row,
            "timestamp": time_s,
        }
        for device, row in devices.items()
    ]
    yield "line", {"metrics": metrics}


def build_thingsboard(time_s, devices):
    yield (
        "line",
        {device: [{"ts": time_s * 1000, "values": row}] for device, row in devices.items()},
    )


def build_things_stack(time_s, devices):
    gateways = [
        {"gateway_ids": {"gateway_id": name}, "timestamp": 4711, "rssi": -80} for name in "ab"
    ]
    for device, row in devices.items():
        yield (
            "line",
            {
                "end_device_ids": {
                    "device_id": device,
                    "application_ids": {"application_id": "hall"},
                },
                "received_at": to_iso(time_s),
                "uplink_message": {
                    "f_cnt": time_s % 99,
                    "decoded_payload": row,
                    "rx_metadata": gateways,
                },
            },
        )


def build_siemens(time_s, devices):
    values = [
        {"id": f"{device}.{name}", "qc": 3, "val": value}
        for device, row in devices.items()
        for name, value in row.items()
    ]
    yield "line", {"seq": time_s % 99, "records": [{"ts": to_iso(time_s), "vals": values}]}


def build_litmus(time_s, devices):
    for device, row in devices.items():
        for name, value in (row | {"idle": 0}).items():
            content = {"deviceName": device, "tagName": name, "success": True, "value": value}
            yield "line", content | {"timestamp": time_s * 1000, "metadata": {}}


def build_tasmota(time_s, devices):
    probes = {device: {"Id": device[::-1]} | row for device, row in devices.items()}
    yield "line", {"Time": to_iso(time_s)[:19], **probes, "TempUnit": "C"}


GATEWAYS = {name[6:]: build for name, build in globals().items() if name.startswith("build_")}


def replay_gateway(gateway, device_names, **options):
    replay = MessageReplay(CHANNELS, topic="line", **options)
    for index, row in enumerate(OWN_ROWS):
        rows = {name: row + 100 * (name != "mixer") for name in device_names}
        devices = {
            name: dict(zip(CHANNELS, row.tolist(), strict=True)) for name, row in rows.items()
        }
        for topic, content in GATEWAYS[gateway](START_S + index, devices):
            replay.publish(content, topic)
    return replay


@pytest.mark.parametrize("gateway", GATEWAYS)
def test_one_device_matches_by_unique_suffix(gateway):
    replay = replay_gateway(gateway, ["mixer"])
    assert_array_equal(replay.get_rows(), OWN_ROWS)
    assert not replay.problems
    if gateway != "node_red":
        assert_array_equal(replay.get_times().astype("M8[s]").astype(int), START_S + np.arange(12))


@pytest.mark.parametrize("gateway", GATEWAYS)
def test_two_devices_are_selected_by_tags(gateway):
    path = "mixer.input:0" if gateway == "shelly" else "mixer"
    if gateway == "things_stack":
        path = "mixer.decoded_payload"
    tags = {name: f"{path}.{name}" for name in CHANNELS}
    replay = replay_gateway(gateway, ["dryer", "mixer", "oven"], tags=tags)
    assert_array_equal(replay.get_rows(), OWN_ROWS)
    assert not replay.problems


@pytest.mark.parametrize("gateway", GATEWAYS)
def test_two_devices_without_tags_are_rejected_as_ambiguous(gateway):
    replay = replay_gateway(gateway, ["dryer", "mixer"])
    assert len(replay.get_rows()) < 5
    cause = next(iter(replay.problems.values()))
    assert "is ambiguous" in cause
    assert "dryer" in cause
    assert "mixer" in cause
    assert replay.dropped["invalid"] >= 11


@pytest.mark.parametrize(
    "gateway", ["opc_ua_pubsub", "shelly", "telegraf", "things_stack", "litmus"]
)
def test_two_devices_are_selected_by_machine(gateway):
    replay = replay_gateway(gateway, ["dryer", "mixer"], machine="Mixer")
    assert_array_equal(replay.get_rows(), OWN_ROWS)
    assert not replay.problems


@pytest.mark.parametrize("gateway", GATEWAYS)
def test_tag_that_never_matches_is_reported_and_not_replaced(gateway):
    replay = replay_gateway(gateway, ["mixer"], tags={"temp": "mixr.temp"})
    assert_array_equal(replay.get_rows()[:11], OWN_ROWS[:11] * [np.nan, 1])
    assert "'mixr.temp' has not matched any value" in replay.problems["tags.temp"]


def test_unmatched_tag_is_withdrawn_when_it_matches_and_stays_so_after_restart():
    replay = MessageReplay(CHANNELS, tags={"temp": "probe-2.Temperature"})
    for _ in range(12):
        replay.publish({"probe-1": {"Temperature": 60}, "flow": 3})
    assert replay.problems["tags.temp"].endswith("The messages have 'probe-1.Temperature'")
    replay.publish({"probe-2": {"Temperature": 60}, "flow": 3})
    replay.restart()
    for _ in range(12):
        replay.publish({"flow": 3})
    assert not replay.problems


@pytest.mark.parametrize(
    ("tags", "content", "expected"),
    [
        ({"temp": "Amps[2]", "flow": "meter.Amps[0]"}, {"meter": {"Amps": [1, 2, 3]}}, [3, 1]),
        ({"temp": "flow[0]", "flow": "flow[1]"}, {"flow": [1, 2, 3]}, [1, 2]),
        ({"temp": "A[1]", "flow": "A[0]"}, [{"id": "plc.A", "v": [1, 2]}], [2, 1]),
        ({"temp": "[2]", "flow": "[0]"}, [1, 2, 3], [3, 1]),
        ({"temp": "em[1].temp"}, {"em": [{"temp": 1}, {"temp": 2}], "flow": 3}, [2, 3]),
        (
            {"temp": "7", "flow": "8"},
            {"vals": [{"id": 8, "val": 1}, {"id": "7", "val": 2}]},
            [2, 1],
        ),
        ({"temp": "flow", "flow": "temp"}, {"temp": 1, "flow": 2}, [2, 1]),
        ({"temp": "a.value", "flow": "v"}, {"a": {"value": 1}, "v": 2}, [1, 2]),
        ({"time": "sampled"}, {"sampled": START_S, "temp": 1, "flow": 2}, [1, 2]),
        ({}, {"cpu": {"temp": 9}, "temp": 1, "flow": 2}, [1, 2]),
        ({}, {"tags": {"temp": 1, "flow": "2"}}, [1, 2]),
        (
            {},
            [{"NodeId": 'ns=3;s="DB1"."temp"', "Value": 1}, {"tag": "[edge]flow", "v": 2}],
            [1, 2],
        ),
    ],
)
def test_path_selects_value(tags, content, expected):
    replay = MessageReplay(CHANNELS, tags=tags)
    replay.publish(content)
    assert replay.get_rows().tolist() == [expected]


@pytest.mark.parametrize(
    ("tags", "content", "cause"),
    [
        ({"temp": "T"}, {"a": {"T": 1}, "b": {"T": 2}, "flow": 3}, "both 'plant/line/a/T' and"),
        ({}, {"em": [{"temp": 1, "flow": 1}, {"temp": 2, "flow": 2}]}, "is ambiguous"),
        ({}, {"data": {"temp": 1}, "temp": 2, "flow": 3}, "is ambiguous"),
        ({}, {"temp": [1, 2, 3], "flow": 3}, "select one under `tags`, as in 'temp[0]'"),
        ({}, {"temp": [1, 2, 3]}, "it has 3 values for one time step"),
    ],
)
def test_ambiguous_value_is_rejected(tags, content, cause):
    replay = MessageReplay(CHANNELS, tags=tags)
    for index in range(4):
        replay.publish(content | {"time": START_S + index})
    assert cause in replay.problems["plant/line"]
    assert len(replay.get_rows()) < 5


@pytest.mark.parametrize("tags", [{}, {"temp": "east.temp", "flow": "east.flow"}])
def test_machines_under_unknown_key_are_rejected_or_selected(tags):
    replay = MessageReplay(CHANNELS, tags=tags)
    for index, row in enumerate(OWN_ROWS):
        for bay, (temp, flow) in ("west", row + 100), ("east", row):
            replay.publish({"bay": bay, "temp": temp, "flow": flow, "time": START_S + index})
    if tags:
        assert_array_equal(replay.get_rows(), OWN_ROWS)
    else:
        assert "each timestamp has several different rows" in replay.problems["plant/line"]
        assert replay.dropped == {"invalid": 19}


def test_rows_under_coarse_clock_are_all_used():
    replay = MessageReplay(CHANNELS, period_s=0.5)
    for index, (temp, flow) in enumerate(OWN_ROWS):
        replay.publish({"temp": temp, "flow": flow, "time": START_S + index // 2})
    assert_array_equal(replay.get_rows(), OWN_ROWS)


def test_one_tag_for_two_channels_is_rejected():
    with pytest.raises(InputError, match="tags has 'T' twice"):
        MessageReplay(CHANNELS, tags={"temp": "T", "flow": "T"})


def test_message_ids_and_changing_topics_are_not_other_devices():
    replay = MessageReplay(CHANNELS, topic="lots/+")
    for index, (temp, flow) in enumerate(OWN_ROWS):
        content = {"id": f"m{index}", "temp": temp, "flow": flow, "time": START_S + index}
        replay.publish(content, f"lots/{index // 6}")
    assert len(replay.get_windows()) == 2
    assert not replay.problems


def test_retained_values_of_two_devices_seed_nothing():
    replay = MessageReplay(CHANNELS, topic="line/#")
    for topic in "line/a/temp", "line/b/temp":
        replay.publish(60, topic, retained=True)
    for _ in range(2):
        replay.publish(3, "line/a/flow")
    assert_array_equal(replay.get_rows(), [[np.nan, 3]])


@pytest.mark.parametrize(("retain", "expected"), [(True, 60), (False, np.nan)])
def test_retained_value_seeds_channel_unless_disabled(retain, expected):
    replay = MessageReplay(CHANNELS, topic="line/#", retain=retain)
    replay.publish(60, "line/temp", retained=True)
    for _ in range(2):
        replay.publish(3, "line/flow")
    assert_array_equal(replay.get_rows(), [[expected, 3]])


def test_absent_optional_channel_delays_no_row():
    replay = MessageReplay(("temp", "flow", "hours"), optional_channels=("hours",), topic="line/#")
    replay.publish(60, "line/temp")
    replay.publish(3, "line/flow")
    assert_array_equal(replay.get_rows(wait_s=0), [[60, 3, np.nan]])


def test_resampling_masks_bundle_sentinels_and_averages_angles():
    options = {"missing_values": ("temp=-200",), "angle_columns": ("flow=360",)}
    replay = MessageReplay(CHANNELS, period_s=4, resample=True, **options)
    for index, row in enumerate([(60, 358), (-200, 2), (62, 356), (64, 0)]):
        replay.publish(dict(zip(CHANNELS, row, strict=True)) | {"time": START_S + index})
    assert replay.get_rows().tolist() == [[62, 359]]


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("q", "Good", "Bad"),
        ("q", True, False),
        ("q", 192, 0),
        ("quality", "192", "24"),
        ("quality", "Good", "Uncertain_LastKnownValue"),
        ("qualityCode", 192, -2147483133),
        ("qc", 3, 0),
        ("success", True, False),
        ("StatusCode", 0, 1 << 31),
        ("StatusCode", {"Symbol": "Good"}, {"Code": 0x40920000, "Symbol": "UncertainInitialValue"}),
        ("Status", "idle", {"Code": 0x80310000}),
    ],
)
def test_bad_quality_masks_tag_also_after_restart(key, good, bad):
    replay = MessageReplay(("a",), topic="line/a")
    for code in good, bad, good:
        replay.publish({"v": 7, key: code}, "line/a")
        replay.restart()
    assert_array_equal(replay.get_rows()[:, 0], [7, np.nan, 7])
    assert not replay.problems


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([{"a": 7, "q": q} for q in (-12, 192, 30)], [7, 7, 7]),
        ([{"a": 7, "quality": quality} for quality in (97.5, 0)], [7, 7]),
        ([{"a": 7, "quality": quality} for quality in (192, 0)], [7, np.nan]),
        ([{"a": 7, "statusCode": 3, "success": 12, "qc": 0.5, "valid": "today"}], [7]),
        ([{"a": 7, "success": False}, {"a": 7, "statusCode": 1 << 31}], [np.nan, np.nan]),
        ([{"a": 7, "quality": "Bad"}], [np.nan]),
        ([{"a": 7, "value": 1, "quality": "Bad"}], [np.nan]),
        ([{"a": 7, "b_quality": "Bad"}, {"a": 7, "a_quality": "Bad"}], [7, np.nan]),
        ([{"a": 7, "b": {"v": 1, "q": False}}], [7]),
        ([{"fields": {"a": 7, "Quality": "StatusBadNoCommunication (0x80310000)"}}], [np.nan]),
        ([{"id": "a", "v": [7, 8, 9], "q": [192, 0, 192]}], [7, np.nan, 9]),
        ([{"id": "a", "v": [7, 8], "q": "Bad"}], [np.nan, np.nan]),
    ],
)
def test_quality_masks_only_associated_values(messages, expected):
    replay = MessageReplay(("a",))
    for message in messages:
        replay.publish(message)
    assert_array_equal(replay.get_rows()[:, 0], expected)


@pytest.mark.parametrize(("good_quality", "expected"), [((), np.nan), (("M7",), 7)])
def test_unknown_quality_is_masked_and_reported_until_declared_good(good_quality, expected):
    replay = MessageReplay(("a",), good_quality=good_quality)
    replay.publish({"a": {"value": 7, "quality": "M7"}})
    assert_array_equal(replay.get_rows(), [[expected]])
    assert ("'M7' is not a known code" in replay.problems.get("quality", "")) != bool(good_quality)
