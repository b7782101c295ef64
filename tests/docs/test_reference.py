"""Checks the docs' links, commands, keys, defaults and class names against the code."""

import importlib.util
import itertools
import re
import runpy
from pathlib import Path
from typing import get_args
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt
from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML

from experiments.campaign.config import DEFAULT_SCHEDULE, CampaignConfig
from experiments.testbed.gate import IncidentMetric, RunMetric
from orchestrator.serving.plant_schema import MachineSettings, PlantSettings
from pipelines.kinds import Kind

CHECKOUT = Path(__file__).parents[2]
DOCS_DIRECTORY = CHECKOUT / "docs"
TOKENS_BY_PAGE = {
    page: MarkdownIt().enable("table").parse(page.read_text("utf-8"))
    for page in (*CHECKOUT.glob("*.md"), *DOCS_DIRECTORY.rglob("*.md"))
}
COMMANDS_SCRIPT = runpy.run_path(DOCS_DIRECTORY / "write_commands.py")
COMMANDS = dict(COMMANDS_SCRIPT["iter_commands"]())


def read_pages(*names):
    return "".join((DOCS_DIRECTORY / f"{name}.md").read_text("utf-8") for name in names)


def iter_links(page):
    """Yield the target path and anchor of each relative link and image in `page`."""
    inline_tokens = (child for token in TOKENS_BY_PAGE[page] for child in token.children or ())
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in inline_tokens)
    for target in filter(None, targets):
        if "://" not in target:
            path, _, anchor = unquote(target).partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def get_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = (
        next_token.content
        for token, next_token in itertools.pairwise(TOKENS_BY_PAGE[page])
        if token.type == "heading_open"
    )
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def iter_config_keys(annotation):
    """Yield the field names of every pydantic model that is nested in `annotation`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield name
            yield from iter_config_keys(field.annotation)
    for argument in get_args(annotation):
        yield from iter_config_keys(argument)


def test_links_and_anchors_resolve():
    broken_links = [
        f"{page.relative_to(CHECKOUT)}: {path.name}#{anchor}"
        for page in TOKENS_BY_PAGE
        for path, anchor in iter_links(page)
        if not path.exists() or (anchor and anchor not in get_anchors(path))
    ]
    assert broken_links == []


def test_readme_links_to_every_page():
    readme = CHECKOUT / "README.md"
    assert TOKENS_BY_PAGE.keys() - {path for path, _ in iter_links(readme)} == {readme}


def test_commands_page_matches_cli():
    expected = COMMANDS_SCRIPT["render_page"]()
    assert read_pages("commands") == expected, "run: python docs/write_commands.py"


def test_documented_commands_use_existing_options():
    code = "\n".join(
        token.content
        for block_token in itertools.chain.from_iterable(TOKENS_BY_PAGE.values())
        for token in (block_token, *(block_token.children or ()))
        if token.type in ("fence", "code_block", "code_inline")
    )
    invocations = re.findall(
        r"(?:^|\$ |\(|bin/|orchestrator )(fogward [a-z][^\n#$)]*)", code, re.MULTILINE
    )
    assert len(invocations) > 100
    for invocation in invocations:
        prefix = " ".join(invocation.split()[:2])
        commands = [command for path, command in COMMANDS.items() if path.startswith(prefix)]
        parameters = [parameter for command in commands for parameter in command.params]
        known_options = {option for parameter in parameters for option in parameter.opts}
        assert commands, invocation
        assert set(re.findall(r"--[\w-]+", invocation)) <= known_options | {"--help"}, invocation


@pytest.mark.parametrize(
    ("model", "pages"),
    [
        (PlantSettings, ("sources", "mqtt", "opc-ua", "alerts", "kubernetes")),
        (CampaignConfig, ("campaigns",)),
    ],
)
def test_config_keys_are_documented(model, pages):
    text = read_pages("configuration", *pages)
    missing_keys = [
        key for key in iter_config_keys(model) if not re.search(rf"`{key}`|\b{key}:", text)
    ]
    assert missing_keys == []


@pytest.mark.parametrize(
    ("model", "heading"),
    [
        (PlantSettings, "plant.yaml"),
        (MachineSettings, "plant.yaml"),
        (CampaignConfig, "campaign.yaml"),
    ],
)
def test_documented_defaults_match_models(model, heading):
    section = read_pages("configuration").split(f"## {heading}")[1].split("\n## ")[0]
    documented_defaults = dict(
        re.findall(r"^\| `(\w+)` \| `?([^|`]*)`? ?\|", section, re.MULTILINE)
    )
    for key, field in model.model_fields.items():
        default = DEFAULT_SCHEDULE.get(key, field.get_default(call_default_factory=True))
        if field.is_required():
            assert documented_defaults[key].strip() == "required"
        elif default not in (None, (), {}) and key != "notify":  # alerts.md documents `notify`.
            documented_default = YAML(typ="safe").load(documented_defaults[key])
            assert documented_default == to_jsonable_python(default), key


def test_hazards_and_gate_metrics_are_documented():
    assert [kind for kind in Kind if f"| `{kind}` |" not in read_pages("hazards")] == []
    gate_metrics = (*get_args(RunMetric), *get_args(IncidentMetric))
    assert [name for name in gate_metrics if f"`{name}`" not in read_pages("campaigns")] == []


def test_architecture_classes_are_defined_in_their_modules():
    section = read_pages("architecture").split("## Main classes")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| `([\w.]+)` \|", section, re.MULTILINE)
    assert len(rows) == section.count("\n| `") > 0
    for class_name, module_name in rows:
        source = Path(importlib.util.find_spec(module_name).origin).read_text("utf-8")
        assert re.search(rf"^class {class_name}\b", source, re.MULTILINE), module_name
