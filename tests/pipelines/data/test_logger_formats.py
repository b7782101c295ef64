"""Tests that the exports of data loggers, written here in their layouts, load unchanged."""

import numpy as np
import pandas as pd
import pytest
from nptdms import ChannelObject, TdmsWriter

from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.data.tables.file_formats import read_raw_table
from pipelines.errors import InputError

TIMES = pd.date_range("2026-03-16 08:00", periods=150, freq="1s")
VALUES = np.random.default_rng(0).normal([60, 30], 1, (150, 2)).round(2)
ISO = "%Y-%m-%d %H:%M:%S"
LVM_SEGMENT = (
    "\t\nChannels\t2\t\t\nSamples\t75\t75\t\nDate\t2026/03/16\t2026/03/16\t\nY_Unit_Label\tg\tg\t\n"
    "X0\t0,0E+0\t0,0E+0\t\nDelta_X\t0,001\t0,001\t\n***End_of_Header***\t\t\t\n"
    "X_Value\ttemp\tflow\tComment\n"
)
TOA5_HEADER = (
    '"TOA5","Site","CR1000","E4668","CR1000.Std.32","CPU:a.CR1","2714","Fast"\n'
    '"TIMESTAMP","RECORD","temp","flow"\n"TS","RN","Deg C","l/min"\n"","","Smp","Avg"\n'
)

# Each layout is a header, and a row template with the fields index, time, temp and flow.
LAYOUTS = {
    "Campbell TOA5": (TOA5_HEADER, f'"{{1:{ISO}}}",{{0}},{{2}},{{3}}'),
    "HOBO": (
        '"Plot Title: 2041"\n"#","Date Time, GMT-05:00","temp","flow","Host","End Of File"\n',
        "{0},{1:%m/%d/%y %I:%M:%S %p},{2},{3}",
    ),
    "Yokogawa recorder": (
        '"Model","GP10"\n"Sampling Interval",1,"s"\n"Start Time","2026/03/16","08:00:00"\n'
        '"Ch","0001","0002"\n"Tag","temp","flow"\n"Unit","°C","l/min"\n"Sampling Data"\n',
        "{1:%Y/%m/%d %H:%M:%S},{2},{3}",
    ),
    "Yokogawa viewer": (
        "Device Type,DX1000\nSample Interval,1.000,sec\n\n,,Ch.,CH001,CH002\n,,Tag,temp,flow\n"
        ",,Unit,C,l/min\nDate,Time,sec,,\n",
        "{1:%Y/%m/%d,%H:%M:%S},0.000,{2},{3}",
    ),
    "Yokogawa oscilloscope": (
        '"Model","DL850"\n"BlockNumber",1,1\n"TraceName","temp","flow"\n"BlockSize",150,150\n'
        '"VUnit","V","V"\n"HResolution",1E-3,1E-3\n"Date",2026/03/16,2026/03/16\n\n',
        ",{2},{3}",
    ),
    "Graphtec": (
        "Vendor,GRAPHTEC\nModel,GL240\nStart time,2026-03-16,08:00:00\nAMP settings\n"
        "CH,Signal name,Input,Range,Filter,Span\n"
        + "".join(f'CH{index}," CH {index}",TEMP,TC_K,Off,100,0\n' for index in range(20))
        + "Data\nNumber,Date&Time,ms,temp,flow,Alarm1-10,AlarmOut\n"
        "NO.,Time,ms,degC,V,A1234567890,A1234\n",
        "{0},{1:%Y/%m/%d %H:%M:%S},0,+ {2},+{3},LLLLLLLLLL,LLLL",
    ),
    "Keysight": (
        "Name:,Data 1\nAcquisition Date:,3/16/2026 8:00:00 AM\nTotal Channels:,2\n"
        "Channel,Name,Function,Range,Resolution,Scale,Gain,Offset,Label,Test,Low,High\n"
        "101,temp,Temp (Type K),None,C,False,1,0,C,Off,0,1\n"
        "102,flow,DC Voltage,Auto,5.5,False,1,0,VDC,Off,0,1\n"
        "Scan Control:,Start Action:,Immediately,Stop Action:,User Terminated\n"
        "Scan,Time,temp,flow\n",
        "{0},{1:%m/%d/%Y %H:%M:%S}:000,{2},{3}",
    ),
    "LabVIEW": ("LabVIEW Measurement\t\nWriter_Version\t2\n" + LVM_SEGMENT, "\t{2}\t{3}"),
    "settings table": (
        "Date,Serial,Firmware\n2026-03-16,1234,2.1\n\ntime,temp,flow\n",
        f"{{1:{ISO}}},{{2}},{{3}}",
    ),
    "comments": (
        "# Turbine: A, row 2\n#\n" * 80 + "# Date and time,temp,flow\n",
        f"{{1:{ISO}}},{{2}},{{3}}",
    ),
    "database console": ("time|temp|flow\n-----|----|----\n", f"{{1:{ISO}}}|{{2}}|{{3}}"),
    "spaces": ("time temp flow\n", f"{{1:{ISO}}} {{2}} {{3}}"),
    "spaces, date apart": ("# date time temp flow\n", f"{{1:{ISO}}} {{2}} {{3}} "),
    "aligned": ("   Date and time      temp      flow\n", f"{{1:{ISO}}}  {{2:8}}  {{3:8}}"),
    "date with spaces": ("Date/Time,temp,flow\n", "{1:%d %m %Y %H:%M:%S},{2},{3}"),
}


def format_rows(layout, rows):
    template = LAYOUTS[layout][1]
    text = "".join(template.format(row + 1, TIMES[row], *VALUES[row]) + "\n" for row in rows)
    return text.replace(".", ",") if layout == "LabVIEW" else text


def assert_matches_values(dataset, row_count=150):
    assert dataset.channels == ("temp", "flow")
    np.testing.assert_array_equal(dataset.x[:, :, 0], VALUES[:row_count].astype(np.float32))
    if dataset.time is not None:
        np.testing.assert_array_equal(dataset.time, TIMES[:row_count])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logger_export_loads_unchanged(load_csv, layout):
    header, template = LAYOUTS[layout]
    dataset = load_csv(header + format_rows(layout, range(150)))
    assert_matches_values(dataset)
    assert (dataset.time is not None) == ("{1" in template)
    for row_count in (1, 3):
        text = header + format_rows(layout, range(row_count))
        assert_matches_values(load_csv(text, dataset.channels, dataset.read_options), row_count)


@pytest.mark.parametrize(
    ("layout", "repeated"), [("Campbell TOA5", TOA5_HEADER), ("LabVIEW", LVM_SEGMENT)]
)
def test_repeated_header_of_several_rows_is_skipped(load_csv, layout, repeated):
    first, second = format_rows(layout, range(75)), format_rows(layout, range(75, 150))
    assert_matches_values(load_csv(LAYOUTS[layout][0] + first + repeated + second))


@pytest.mark.parametrize(
    "footer",
    [
        ",,,,,,,\n" * 400,
        ";;\n,\n",
        "End of report\n",
        "Min,,1,2\nMax,,3,4\n\nRows,150\n",
        "# end\n",
    ],
)
def test_footer_is_not_data(load_csv, footer):
    assert_matches_values(load_csv(TOA5_HEADER + format_rows("Campbell TOA5", range(150)) + footer))


def test_row_may_add_text_in_optional_columns_but_not_lose_a_value(load_csv):
    text = LAYOUTS["HOBO"][0] + format_rows("HOBO", range(150))
    assert_matches_values(load_csv(text.removesuffix("\n") + ",Logged,Logged\n"))
    with pytest.raises(InputError, match="row 152 has 3 cells"):
        load_csv(text[: text.rindex(",")])


def test_names_that_resemble_units_are_not_replaced_by_a_title(load_csv):
    assert load_csv("Site,A\n\nkW,rpm\n1.5,2.5\n3.5,4.5\n").channels == ("kW", "rpm")


def test_ragged_rows_are_bounded(load_csv):
    with pytest.raises(InputError, match="more than 5,000 rows, starting with row 201"):
        load_csv(("1.5," * 99 + "2\n") * 200 + "3\n" * 6000)


def test_second_header_in_another_order_is_rejected(load_csv):
    with pytest.raises(InputError, match="row 6 is a second header"):
        load_csv("a,b,c\n" + "1,2,3\n" * 4 + "b,a,c\n" + "2,1,3\n" * 4)


def test_space_separated_names_with_spaces_are_rejected(load_csv):
    with pytest.raises(InputError, match="3 words for 2 columns"):
        load_csv("oil temp flow\n1.5 2.5\n3.5 4.5\n")


def test_millisecond_column_refines_the_time(load_csv):
    rows = (f"16.03.2026,08:00:0{i // 4},{i % 4 * 250},{np.sin(i)}\n" for i in range(12))
    dataset = load_csv("Date,Time,Millitm,temp\n" + "".join(rows))
    assert dataset.channels == ("temp",)
    assert set(np.diff(dataset.time)) == {np.timedelta64(250, "ms")}


def write_tdms(path, channels):
    with TdmsWriter(path) as writer:
        writer.write_segment([ChannelObject(*channel) for channel in channels])
    return str(path)


def test_tdms_waveforms_keep_their_clock_and_rates(tmp_path):
    timing = {"wf_start_time": TIMES[0].to_datetime64(), "wf_increment": 1.0}
    channels = [
        ("fast", "temp", VALUES[:, 0].copy(), timing),
        ("slow", "flow", VALUES[::5, 1].copy(), timing | {"wf_increment": 5.0}),
    ]
    dataset = load_dataset(write_tdms(tmp_path / "a.tdms", channels))
    np.testing.assert_array_equal(dataset.time, TIMES)
    expected = np.column_stack([VALUES[:, 0], VALUES[::5, 1].repeat(5)])
    np.testing.assert_array_equal(dataset.x[:, :, 0], expected.astype(np.float32))


def test_tdms_channels_may_hold_times_and_labels(tmp_path):
    columns = {"time": TIMES.to_numpy(), "temp": VALUES[:, 0].copy(), "flow": VALUES[:, 1].copy()}
    channels = [("log", name, values) for name, values in columns.items()]
    path = write_tdms(tmp_path / "a.tdms", [*channels, ("log", "fault", ["ok", "jam"] * 75)])
    dataset = load_dataset(path, ReadOptions(label="fault"))
    assert_matches_values(dataset)
    assert dataset.classes == ("jam", "ok")


def test_tdms_groups_with_equal_channels_are_separate_recordings(tmp_path):
    timing = {"wf_increment": 1 / 25_600}
    channels = [(f"run {run}", "x", VALUES[:, run].copy(), timing) for run in (0, 1)]
    dataset = load_dataset(write_tdms(tmp_path / "a.tdms", channels), ReadOptions(window=100))
    np.testing.assert_array_equal(dataset.x[:, 0], VALUES[:100].T.astype(np.float32))


def test_tdms_channels_that_cannot_be_aligned_are_rejected(tmp_path):
    channels = [("log", "temp", VALUES[:, 0].copy()), ("log", "flow", VALUES[:30, 1].copy())]
    with pytest.raises(InputError, match="'flow' has 30 values"):
        load_dataset(write_tdms(tmp_path / "a.tdms", channels))


def test_corrupt_tdms_file_loads_or_raises_input_error(tmp_path):
    timing = {"wf_start_time": TIMES[0].to_datetime64(), "wf_increment": 1.0}
    path = tmp_path / "a.tdms"
    write_tdms(path, [("log", "temp", VALUES[:8, 0].copy(), timing)])
    content, rejected_count = path.read_bytes(), 0
    for index in range(0, len(content), 4):
        path.write_bytes(content[:index] + b"\x7f" * 4 + content[index + 4 :])
        try:
            read_raw_table(path, ReadOptions())
        except InputError:
            rejected_count += 1
    assert rejected_count > 10
