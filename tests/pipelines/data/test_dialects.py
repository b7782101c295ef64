"""Every table dialect loads as the same windows, or raises an error that names the cause."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pipelines.data import limits
from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.errors import InputError


def format_csv(frame, **options):
    return frame.to_csv(index=False, **options)


def insert_below_header(frame, line):
    return format_csv(frame).replace("\n", f"\n{line}\n", 1)


def format_thousands(frame, separators):
    formatted = frame.pressure.map("{:,.1f}".format).str.translate(str.maketrans(",.", separators))
    return frame.assign(pressure=formatted)


def to_spreadsheet_days(times):
    return (times - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)


DIALECTS = {
    "semicolons and decimal commas": lambda f: format_csv(f, sep=";", decimal=","),
    "quoted decimal commas": lambda f: format_csv(f, decimal=","),
    "tabs": lambda f: format_csv(f, sep="\t"),
    "byte-order mark and CRLF": lambda f: "\ufeff" + format_csv(f, lineterminator="\r\n"),
    "all quoted and spaced": lambda f: format_csv(f, quoting=1).replace(",", ", "),
    "title": lambda f: "Pump 4; March, 2024\n\n" + format_csv(f),
    "padded details": lambda f: "Exported,2024-04-01,,\nRate,60,,\n,,,\n" + format_csv(f),
    "units": lambda f: insert_below_header(f, ",°C,1/min,"),
    "no units": lambda f: insert_below_header(f, ",-,-,"),
    "semicolons in a remark": lambda f: format_csv(f.assign(remark="seen; fine")),
    "empty rows": lambda f: insert_below_header(f, "\n  \n,,,") + "\n,,,\n",
    "trailing separators": lambda f: format_csv(f).replace("\n", ",\n"),
    "totals": lambda f: format_csv(f) + "Total,1,2,\n",
    "two exports joined": lambda f: format_csv(f[:9]) + format_csv(f[9:]),
    "pandas index": lambda f: f.to_csv(),
    "newest first": lambda f: format_csv(f[::-1]),
    "shuffled": lambda f: format_csv(f.sample(frac=1, random_state=0)),
    "thousands commas": lambda f: format_csv(format_thousands(f, ",.")),
    "thousands points": lambda f: format_csv(format_thousands(f, ".,"), sep=";", decimal=","),
    "thousands spaces": lambda f: format_csv(format_thousands(f, "\xa0,"), sep=";", decimal=","),
    "day first": lambda f: format_csv(f, date_format="%d/%m/%Y %H:%M"),
    "month first": lambda f: format_csv(f, date_format="%m/%d/%y %I:%M:%S %p"),
    "month by name": lambda f: format_csv(f, date_format="%d-%b-%y %H:%M:%S,000"),
    "offset": lambda f: format_csv(
        f.assign(timestamp=f.timestamp.dt.tz_localize("UTC").dt.tz_convert("CET"))
    ),
    "digits alone": lambda f: format_csv(f, date_format="%Y%m%d%H%M%S"),
    "a zone by name": lambda f: format_csv(f, date_format="%Y-%m-%d %H:%M:%S CET"),
    "unix milliseconds": lambda f: format_csv(
        f.assign(timestamp=f.timestamp.dt.as_unit("ms").astype(int))
    ),
    "spreadsheet days": lambda f: format_csv(f.assign(timestamp=to_spreadsheet_days(f.timestamp))),
    "spreadsheet days called time": lambda f: format_csv(
        f.assign(Time=to_spreadsheet_days(f.timestamp)).drop(columns="timestamp")
    ),
    "date and time apart": lambda f: format_csv(
        f.assign(Date=f.timestamp.dt.date, Time=f.timestamp.dt.time).drop(columns="timestamp")
    ),
    "a label in other spellings": lambda f: format_csv(f).replace("worn", " Worn.", 1),
}


def assert_matches_frame(dataset, frame):
    expected = frame[["temp", "pressure"]].to_numpy(np.float32).reshape(8, 5, 2).swapaxes(1, 2)
    np.testing.assert_array_equal(dataset.x, expected)
    np.testing.assert_array_equal(dataset.time, frame.timestamp[::5])
    assert dataset.channels == ("temp", "pressure")
    assert [dataset.classes[code] for code in dataset.y] == list(frame.fault[::5])
    assert dataset.classes[dataset.healthy] == "normal"


@pytest.mark.parametrize("dialect", DIALECTS)
def test_load_is_independent_of_csv_dialect(frame, load_csv, dialect):
    assert_matches_frame(load_csv(DIALECTS[dialect](frame), label="Fault", window=5), frame)


@pytest.mark.parametrize("step_s", [1, 10, 60, 900, 3600])
@pytest.mark.parametrize("decimals", [5, 10])
def test_load_detects_spreadsheet_days_by_interval(load_csv, step_s, decimals):
    times = pd.date_range("2024-03-01 08:00", periods=200, freq=f"{step_s}s")
    table = pd.DataFrame(
        {"time": np.round(to_spreadsheet_days(times), decimals), "a": np.sin(range(200))}
    )
    start_times = load_csv(format_csv(table), window=10).time
    assert abs(start_times - times[::10].to_numpy()).max() < np.timedelta64(500, "ms")


@pytest.mark.parametrize(
    ("name", "hz"),
    [*(("time", hz) for hz in (1, 10, 25, 50, 100, 1000)), ("time_s", 24), ("timestamp_ms", 1)],
)
def test_load_elapsed_time_in_spreadsheet_day_range_has_no_dates(load_csv, name, hz):
    table = pd.DataFrame({name: 45_000 + np.arange(200) / hz, "a": np.sin(range(200))})
    dataset = load_csv(format_csv(table), window=10)
    assert (len(dataset), dataset.time) == (20, None)


def test_load_workbook_skips_title_and_notes_sheet(frame, tmp_path):
    with pd.ExcelWriter(tmp_path / "workbook.xlsx") as workbook:
        pd.DataFrame({"readme": ["hello"]}).to_excel(workbook, sheet_name="notes")
        frame.to_excel(workbook, sheet_name="data", index=False, startrow=2, startcol=1)
        workbook.sheets["data"]["B1"] = "Pump 4"
    dataset = load_dataset(str(tmp_path / "workbook.xlsx"), ReadOptions(label="fault", window=5))
    assert_matches_frame(dataset, frame)
    assert dataset.row[0] == 0


def test_load_workbook_parses_mixed_numeric_and_text_cells(tmp_path):
    cells = {"a": ["0,5", "1,5"], "rpm": ["2.146", 950], "b": [1.234, "Bad"]}
    pd.DataFrame(cells).to_excel(tmp_path / "a.xlsx", index=False)
    expected = np.float32([[0.5, 2146, 1.234], [1.5, 950, np.nan]])
    with pytest.raises(InputError, match=r"'2\.146' may have a decimal or a thousands"):
        load_dataset(str(tmp_path / "a.xlsx"))
    dataset = load_dataset(str(tmp_path / "a.xlsx"), ReadOptions(decimal=","))
    np.testing.assert_array_equal(dataset.x[:, :, 0], expected)


def test_load_accepts_column_names_starting_with_digits(load_csv):
    assert load_csv("10TI101.PV,2nd stage\n1.5,2\n3,4.5\n").channels == ("10TI101.PV", "2nd stage")


def test_load_workbook_with_two_tables_requires_sheet(frame, tmp_path):
    with pd.ExcelWriter(tmp_path / "workbook.xlsx") as workbook:
        frame[:15].to_excel(workbook, sheet_name="May", index=False)
        frame.to_excel(workbook, sheet_name="June", index=False)
    with pytest.raises(InputError, match="--sheet"):
        load_dataset(str(tmp_path / "workbook.xlsx"), ReadOptions(label="fault"))
    assert (
        len(load_dataset(str(tmp_path / "workbook.xlsx"), ReadOptions(label="fault", sheet="may")))
        == 15
    )


def test_load_parquet_uses_datetime_index_as_time(frame, tmp_path):
    frame = frame.assign(blob=b"\xff", spectrum=[[1, 2]] * 40)
    frame.astype({"fault": "category"}).set_index("timestamp").to_parquet(tmp_path / "t.parquet")
    assert_matches_frame(
        load_dataset(str(tmp_path / "t.parquet"), ReadOptions(label="fault", window=5)), frame
    )


def test_load_utf16_requires_encoding_and_does_not_store_it(frame, tmp_path):
    path = tmp_path / "t.csv"
    path.write_text(format_csv(frame), "utf-16")
    with pytest.raises(InputError, match="--encoding"):
        load_dataset(str(path), ReadOptions(label="fault"))
    dataset = load_dataset(str(path), ReadOptions(label="fault", window=5, encoding="utf-16"))
    assert_matches_frame(dataset, frame)
    assert dataset.read_options.encoding is None


def test_load_ambiguous_date_requires_explicit_or_stored_order(frame, load_csv):
    one_day = format_csv(frame[:20], date_format="%d/%m/%Y %H:%M")
    with pytest.raises(InputError, match=r"'12/03/2024'.*--date-order"):
        load_csv(one_day, label="fault")
    assert str(load_csv(one_day, label="fault", date_order="mdy").time[0]).startswith("2024-12-03")
    training_data = load_csv(DIALECTS["day first"](frame), label="fault")
    assert (
        load_csv(one_day, training_data.channels, training_data.read_options).time[0]
        == frame.timestamp[0]
    )


@pytest.mark.parametrize(
    ("cell", "date_order", "expected"),
    [
        ("31/12/69 08:00", None, "2069-12-31T08:00"),
        ("31/12/70 08:00", None, "1970-12-31T08:00"),
        ("5/01/02 08:00", "ymd", "2005-01-02T08:00"),
        ("2024/1/2 08:00", "dmy", "2024-01-02T08:00"),
        ("31.01.2024 24:00 -0530", None, "2024-02-01T05:30"),
        ("Sept 3, 2024 12:15 AM +01", None, "2024-09-02T23:15"),
    ],
)
def test_load_parses_time_text(load_csv, cell, date_order, expected):
    dataset = load_csv(f"timestamp;a\n{cell};1.5\n{cell};2.5\n", date_order=date_order)
    assert dataset.time[0] == np.datetime64(expected)


@pytest.mark.parametrize("cell", ["30/02/2024 08:00", "31/01/202 08:00", "31/01/2024 08:00+99"])
def test_load_rejects_invalid_time_text(load_csv, cell):
    with pytest.raises(InputError, match=r"row 3 .* is not a time"):
        load_csv(f"timestamp;a\n31/01/2024 07:00;1.5\n{cell};2.5\n")


def test_load_ambiguous_comma_requires_decimal_option(load_csv):
    text = "a;b\n1,234;5\n2,500;7\n"
    with pytest.raises(InputError, match=r"'1,234'.*--decimal"):
        load_csv(text)
    assert load_csv(text, decimal=",").x[1, 0, 0] == 2.5
    assert load_csv(text, decimal=".").x[1, 0, 0] == 2500
    assert load_csv("a;b\n1.234;0,5\n2.500;7\n").x[1, 0, 0] == 2500


@pytest.mark.parametrize(
    "marker", ["", "NaN", "inf", "Bad", "I/O Timeout", "Pt Created", "#DIV/0!"]
)
@pytest.mark.parametrize("row", [0, 7])
def test_load_text_in_numeric_column_is_nan(frame, load_csv, marker, row):
    frame = frame.astype({"temp": str})
    frame.loc[row, "temp"] = marker
    assert np.argwhere(np.isnan(load_csv(frame, label="fault").x)).tolist() == [[row, 0, 0]]


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("temp", "about 12", "row 11 of column 'temp' holds 'about 12'"),
        ("temp", "12 bar", "row 11 of column 'temp' holds '12 bar'"),
        ("fault", '"worn', "row 11 opens a quote"),
        ("temp", "1,2,3", "row 11 has 6 cells"),
        ("timestamp", "noon", "row 11 of column 'timestamp' holds 'noon'"),
        ("timestamp", "2024-02-31 10:00", "row 11 of column 'timestamp'"),
        ("timestamp", "", "row 11 has no time"),
    ],
)
def test_load_invalid_cell_reports_file_row_and_column(frame, load_csv, column, cell, message):
    frame = frame.astype(str)
    frame.loc[7, column] = "@"
    with pytest.raises(InputError, match=f"data.csv: {message}"):
        load_csv(insert_below_header(frame, " \n").replace("@", cell), label="fault")


@pytest.mark.parametrize("text", ["", "\n\n", "a,b\n"])
def test_load_empty_table_raises(load_csv, text):
    with pytest.raises(InputError, match="Export it again"):
        load_csv(text)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "tdms", "npz", "wav", "mat"])
def test_load_corrupt_file_raises_input_error(tmp_path, suffix):
    (tmp_path / f"a.{suffix}").write_bytes(np.random.default_rng(0).bytes(500))
    with pytest.raises(InputError, match=f"a.{suffix}"):
        load_dataset(str(tmp_path / f"a.{suffix}"), ReadOptions(window=4))


def test_load_rejects_input_over_limits(tmp_path, load_csv):
    with (tmp_path / "huge.csv").open("wb") as sparse_file:
        sparse_file.truncate(limits.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit is 500 MB"):
        load_dataset(str(tmp_path / "huge.csv"))
    with pytest.raises(InputError, match="5,000 channels"):
        load_csv(("1.5," * 4999 + "2\n") * 3)


CELLS = st.sampled_from(
    [
        *("", " ", "1", "2", "-2.5", "1,5", "1e999", "Bad", "on", '"', "a", "é", "\x00", "Total"),
        *("time", "tag", "value", "run", "fault", "machine", "running", "2024-01-02", "10:00"),
    ]
)


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(CELLS, min_size=2, max_size=3), max_size=7), st.sampled_from(",;"))
def test_load_arbitrary_text_returns_windows_or_raises_input_error(load_csv, rows, separator):
    try:
        dataset = load_csv("\n".join(separator.join(row) for row in rows))
    except InputError as error:
        message = str(error)
    else:
        assert dataset.x.shape == (len(dataset.y), len(dataset.channels), 1)
        return
    assert "data.csv: " in message


@pytest.mark.parametrize(
    "date_format",
    [
        *("%d/%m/%y %H", "%d %m %Y %H:%M", "%Y %m %d %H:%M", "%Y%m%dT%H%M%S", "%Y%m%d %H:%M"),
        *("%a, %d %b %Y %H:%M", "%d.%m.%Y %H.%M.%S", "%Y-%m-%d_%H-%M-%S", "%m/%d/%Y %I %p"),
        *("%H:%M %d/%m/%Y", "%a %b %d %H:%M:%S %Y", "%Y年%m月%d日 %H:%M", "%Y-%m-%d %H:%M UTC+00"),
    ],
)
def test_load_infers_time_notation(frame, load_csv, date_format):
    frame["timestamp"] = pd.date_range("2024-03-12", periods=40, freq="1h")
    text = format_csv(frame, date_format=date_format)
    assert_matches_frame(load_csv(text, label="fault", window=5), frame)


@pytest.mark.parametrize("time_format", ["%Y-%j %H%M", "%y%m%d%H%M", "%Hh%M le %d/%m/%Y"])
def test_load_with_time_format(frame, load_csv, time_format):
    text = format_csv(frame, date_format=time_format).replace("timestamp", "moment")
    assert_matches_frame(load_csv(text, label="fault", window=5, time_format=time_format), frame)
    with pytest.raises(InputError, match=r"row 2 .* does not match --time-format"):
        load_csv(text, label="fault", time="moment", time_format="%d.%m.%Y")


@pytest.mark.parametrize(
    ("date_format", "message"),
    [("%y/%m/%d %H:%M", "--date-order ymd"), ("%Y-%j %H%M", "--time-format")],
)
def test_load_unknown_time_notation_names_the_option(frame, load_csv, date_format, message):
    with pytest.raises(InputError, match=message):
        load_csv(format_csv(frame, date_format=date_format).replace("timestamp", "time"))


def test_load_elapsed_time_beyond_a_day(frame, load_csv):
    frame = frame.rename(columns={"timestamp": "time"})
    frame["time"] = [f"{hour}:00:00" for hour in (*range(7), *range(20, 53))]
    assert load_csv(frame, label="fault", window=10).row.tolist() == [7, 20, 30]
