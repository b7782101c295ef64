import pickle

import pytest

from pipelines.errors import Hint, InputError, Message, Setting


def format_yaml_key(setting):
    if setting.name == "ignore":
        return None
    return f"{setting.name}:" if setting.value is None else f"{setting.name}: {setting.value}"


@pytest.fixture
def wrapped_error():
    column, hint = "--period", Hint(t", or use {Setting('ignore')}")
    cause = InputError(t"{column!r} has {1200:,} gaps. Add {Setting('period_s', 0.5)}{hint}.")
    return InputError(t"{'--sheet.csv'}: {cause}")


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (Setting("date_order"), "--date-order"),
        (Setting("machine", "press"), "--machine-column 'press'"),
        (Setting("classes", "ok,worn"), "--classes ok,worn"),
        (Setting("classes", "ok,not ok"), "--classes 'ok,not ok'"),
        (Setting("classes", "\x1b[2J"), r"--classes '\x1b[2J'"),
        (Setting("period_s", 60.0), "--period 60"),
        (Setting("anyway", True), "--anyway"),
    ],
)
def test_message_text_shows_setting_as_flag(setting, expected):
    assert str(InputError(t"{setting}")) == expected


@pytest.mark.parametrize(
    "transfer",
    [
        lambda error: error.message,
        lambda error: pickle.loads(pickle.dumps(error)).message,
        lambda error: Message.from_json(error.message.to_json()),
    ],
    ids=["direct", "pickle", "json"],
)
def test_render_rewrites_settings_and_keeps_user_text(wrapped_error, transfer):
    message = transfer(wrapped_error)
    prefix = "--sheet.csv: '--period' has 1,200 gaps."
    assert message == f"{prefix} Add --period 0.5, or use --ignore."
    assert message.render(format_yaml_key) == f"{prefix} Add period_s: 0.5."


def test_render_shows_flag_for_unsupported_setting_outside_hint():
    assert Message(t"Use {Setting('ignore')}.").render(format_yaml_key) == "Use --ignore."
