"""Tests for the quality model that files, MQTT and OPC UA share."""

import pytest
from asyncua.ua.status_codes import code_to_name_doc

from pipelines.data.quality_codes import Quality, QualityDecoder, classify_opc_ua_status

GOOD, UNCERTAIN, BAD, UNKNOWN = Quality


@pytest.mark.parametrize(
    ("field_name", "codes", "expected"),
    [
        ("quality", ["Good", "GOOD_LOCAL", "Bad Input", "Comm Fail"], [GOOD, GOOD, BAD, BAD]),
        ("q", [True, False, None], [GOOD, BAD, GOOD]),
        ("Status", ["", "E", "S", "U", "D", "X"], [GOOD, BAD, BAD, BAD, BAD, UNKNOWN]),
        ("Status", ["Normal", "HiHi", "Low Alarm", "?"], [GOOD, UNCERTAIN, UNCERTAIN, UNKNOWN]),
        ("quality", [0, "192.0", 216, 24, 68, 84], [BAD, GOOD, GOOD, BAD, BAD, UNCERTAIN]),
        ("quality", [0, 192, 500, 300], [BAD, GOOD, BAD, UNKNOWN]),
        ("quality", ["0x400C0", "0x40000"], [GOOD, UNKNOWN]),
        ("StatusCode", [0, 0x400, 0x960000, "0x808C0000", -(1 << 31)], [GOOD] * 3 + [BAD] * 2),
        ("Validity", ["1", "0", "2"], [GOOD, BAD, UNKNOWN]),
        ("isInvalid", [1, 0, True, False], [BAD, GOOD, BAD, GOOD]),
        ("qc", [0, 1, 3], [BAD, UNCERTAIN, GOOD]),
        ("Quality", ["Succeeded. StatusGood (0x0)", "Failed (0x80340000)"], [GOOD, BAD]),
        ("quality", [0, 1], [UNKNOWN, UNKNOWN]),
        ("quality", [1 << 40, 0.5, float("nan"), {"code": 1}], [UNKNOWN] * 4),
    ],
)
def test_classify_codes(field_name, codes, expected):
    assert QualityDecoder().classify_codes(codes, field_name) == expected


def test_zero_is_bad_once_a_stream_has_used_opc_da():
    decoder = QualityDecoder()
    assert [decoder.classify_codes([code])[0] for code in (0, 192, 0)] == [GOOD, GOOD, BAD]


def test_good_codes_resolve_an_unknown_scheme():
    assert QualityDecoder(["100"]).classify_codes([100, 0]) == [GOOD, BAD]
    assert QualityDecoder(["Manual"]).classify_codes(["manual", 0]) == [GOOD, GOOD]
    assert QualityDecoder(["0"]).classify_codes([0, 1]) == [GOOD, UNKNOWN]


def test_unknown_codes_are_reported_and_bounded():
    decoder = QualityDecoder()
    decoder.classify_codes([f"x{index}" for index in range(1000)])
    assert len(decoder.unknown_codes) < 20
    assert "'x0'" in decoder.format_notes()[0]


def test_opc_ua_status_has_one_quality_by_name_and_by_number():
    for code, (name, _) in code_to_name_doc.items():
        assert QualityDecoder().classify_codes([name]) == [classify_opc_ua_status(code)], name
    assert QualityDecoder().classify_codes(["UncertainInitialValue"]) == [BAD]
