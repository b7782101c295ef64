"""Renders self-contained HTML pages: every value is escaped, and no page loads a resource."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from pipelines.errors import InputError, Setting
from pipelines.reporting.document import Document, format_number


def create_environment(*packages: str) -> jinja2.Environment:
    """Return an environment that loads from `templates/` in each of `packages`, then in this one.

    A page's template extends `base.html.jinja`, and fills the blocks `title` and `body`.
    """
    loaders = [jinja2.PackageLoader(name) for name in (*packages, "pipelines.reporting")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=format_number, integer="{:,}".format)
    return environment


def render_document(document: Document, subtitle: str = "", generator: str = "Fogward") -> str:
    """Return the page of `document`. Its `generator` meta tag lies within the first 200 bytes."""
    template = create_environment().get_template("document.html.jinja")
    return template.render(document=document, subtitle=subtitle, generator=generator)


def prepare_report_path(
    path: Path, setting: Setting, generator: str, bundle_directories: Sequence[Path]
) -> None:
    """Raise `InputError` unless a report may be written to `path`, and create its directory.

    Only an earlier page of the same `generator` may be overwritten. A file inside one of
    `bundle_directories` could change that bundle's digest.
    """
    if any(path.resolve().is_relative_to(bundle.resolve()) for bundle in bundle_directories):
        raise InputError(t"{path} would be inside a bundle. Choose another path for {setting}.")
    if path.exists():
        if not path.is_file():
            raise InputError(t"{path} is not a file. Give an HTML file for {setting}.")
        with path.open("rb") as file:
            head = file.read(200)
        if head and f'content="{generator}"'.encode() not in head:
            raise InputError(
                t"{path} is not a report of this command. Choose a new file for {setting}."
            )
    path.parent.mkdir(parents=True, exist_ok=True)
