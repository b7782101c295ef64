import pytest

from experiments.campaign.config import CampaignConfig
from fognode.yaml_loader import read_settings_file
from pipelines.errors import InputError

VALID_CONFIG = """\
data: ajp
seed: 1
design: full
factors:
  sensor_failure: [0, 1, 2]
  node_failure: [0, 1]
tasks_per_scenario: 5
policies: [none, fair, default]
gates:
  - {metric: lost_tasks, max: 0}
  - metric: fd
    stat: p95
    max: 2.0
"""


@pytest.fixture
def load_config(tmp_path):
    def write_and_load(text):
        (tmp_path / "campaign.yaml").write_bytes(text.encode())
        return read_settings_file(tmp_path / "campaign.yaml", CampaignConfig)

    return write_and_load


def test_load_config_ignores_key_order_and_line_endings(load_config):
    reordered = VALID_CONFIG.replace("  sensor_failure: [0, 1, 2]\n", "").replace(
        "tasks_per", "  sensor_failure:  # all\n  - 2\n  - 0\n  - 1\n\ntasks_per"
    )
    config = load_config("\ufeff---\n" + reordered.replace("\n", "\r\n"))
    assert config.model_dump_json() == load_config(VALID_CONFIG).model_dump_json()


def test_load_config_numeric_class_name_becomes_string(load_config):
    assert load_config(VALID_CONFIG + "healthy: 0\nwindow: 8\n").read_options.model_dump(
        exclude_unset=True
    ) == {
        "healthy": "0",
        "window": 8,
    }


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "message"),
    [
        ("seed:", "sead:", "line 2.*Did you mean seed"),
        ("factors:", "factor:", "line 4.*Did you mean factors"),
        ("full", "ful", "line 3.*Did you mean full"),
        ("sensor_failure", "sensor_falure", "line 5.*Did you mean sensor_failure"),
        ("[0, 1]", "[0, 3]", "line 6.*no level 3. Choose from 0, 1, 2"),
        ("node_failure", "noise", "line 6.*no level 1. Choose from 0, 2"),
        ("[0, 1]", "[1, 1]", "line 6.*twice"),
        ("[0, 1]", "1", "line 6.*must be a list"),
        ("node_failure", "sensor_failure", "line 6.*duplicate key"),
        ("  node_failure", "\tnode_failure", "line 6.*not tabs"),
        ("scenario: 5", "scenario: 0", "line 7.*greater than or equal to 1"),
        ("scenario: 5", "scenario: yes", "line 7.*integer"),
        ("default]", "defualt]", "line 8.*Did you mean default"),
        ("default]", "absent:Policy]", "line 8.*cannot be loaded"),
        ("default]", "json:JSONDecoder]", "line 8.*no method `remedies`"),
        ("default]", "orchestrator.core.policy:Policy]", "line 8.*raised TypeError"),
        ("seed: 1", "how: {node_failure: loss}", "line 2.*no mode 'loss': choose kill"),
        ("seed: 1", "how: {sensor_failure: nan}", "line 2.*has no modes"),
        ("seed: 1", "how: {link_failure: loss}", "line 2.*no level of link_failure"),
        ("seed: 1", "how: {node_failure: [kill, kill]}", "line 2.*twice"),
        ("seed: 1", "strength: {throttle: 2}", "line 2.*not one of the modes in `how`"),
        ("seed: 1", "how: {node_failure: throttle}\nstrength: {throttle: 0}", "line 3.*1.5 to 20"),
        ("seed: 1", "strength: {sensor_failure: 2}", "line 2.*share of channels.*0.02 to 1"),
        ("seed: 1", "strength: {noise: 1}", "line 2.*no level of noise"),
        ("seed: 1", "strength: {node_failure: 1}", "line 2.*depends on its mode"),
        ("seed: 1", "sweep: {nosie: auto}", "line 2.*Did you mean noise"),
        ("seed: 1", "sweep: {kill: auto}", "line 2.*kill has no strength"),
        ("seed: 1", "sweep: {hum: [1, 99]}", "line 2.*0.05 to 10, not 99"),
        ("seed: 1", "sweep: {hum: 2}", "line 2.*list"),
        ("seed: 1", "sweep: {hum: [1, x]}", "line 2.*number"),
        ("seed: 1", "channels: {hum: TS1}", "line 2.*neither `factors` nor `sweep`"),
        ("seed: 1", "channels: {node_failure: TS1}", "line 2.*cannot be confined"),
        ("seed: 1", "duration_tasks: {sensor_failure: 0}", "line 2.*greater than or equal to 1"),
        ("seed: 1", "standby: true", "line 2.*raise hazard_tasks"),
        ("lost_tasks", "lost_task", "line 10.*Did you mean lost_tasks"),
        ("max: 0}", "maks: 0}", "line 10.*Did you mean max"),
        (", max: 0}", "}", "line 10.*needs `min` or `max`"),
        ("p95", "p96", "line 12.*Did you mean p9"),
        ("2.0", "2,0", "line 13.*number"),
        ("2.0", ".nan", "line 13.*finite"),
        ("full", "random", "line 3.*needs `scenarios`"),
        ("data: ajp\n", "", "give `data` for a local testbed"),
        (VALID_CONFIG, "", "key: value"),
        ("ajp", "a" * 2_000_000, "over 1,000,000 bytes"),
    ],
    ids=lambda text: text[:20],
)
def test_load_config_invalid_value_reports_line(load_config, valid_text, invalid_text, message):
    with pytest.raises(InputError, match=message):
        load_config(VALID_CONFIG.replace(valid_text, invalid_text))


@pytest.mark.parametrize(
    ("keys", "schedule"),
    [("", (12, 8)), ("tasks_per_scenario: 20", (20, 2)), ("hazard_tasks: 3", (5, 3))],
)
def test_schedule_is_long_unless_the_file_sets_a_key(load_config, keys, schedule):
    config = load_config(VALID_CONFIG.replace("tasks_per_scenario: 5", keys))
    assert (config.tasks_per_scenario, config.hazard_tasks) == schedule
