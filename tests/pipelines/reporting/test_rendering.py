"""Rendering of the document model as HTML and in the terminal."""

import io
import re
import subprocess
import sys

import numpy as np
import pytest
from rich.console import Console

from pipelines.reporting.console import print_document
from pipelines.reporting.document import BulletList, Document, Section, Table, format_number
from pipelines.reporting.html import render_document
from pipelines.reporting.plots import render_plot

MARKUP = "<marquee>[/b]:fire:$\\x$"


@pytest.fixture
def document():
    table = Table(MARKUP, [MARKUP, "Value"], [[MARKUP, 1234]], headline=True)
    chart = render_plot(MARKUP, lambda figure: figure.subplots().set_title(MARKUP))
    return Document(
        MARKUP, [MARKUP], [Section(MARKUP, [MARKUP, table, chart, BulletList([MARKUP])])]
    )


def test_render_document_escapes_every_text_and_loads_no_resource(document):
    page = render_document(document, subtitle=MARKUP)
    assert "<marquee" not in page
    assert page.count("&lt;marquee&gt;[/b]:fire:$\\x$") == 12
    assert re.findall(r"""(?:src=|href=|url\(|@import)["']?+(?!#|data:)""", page) == []


def test_print_document_ignores_console_markup_and_emoji(document):
    output = io.StringIO()
    print_document(document, Console(file=output))
    assert output.getvalue().count(MARKUP) == 4


def test_table_formats_cells_by_type():
    table = Table("", ["a", "b"], [["text", 1234], [None, np.float32(0.987)], [1.0, np.nan]])
    dash = "\N{EN DASH}"
    assert table.formatted_rows == [["text", "1,234"], [dash, "0.99"], ["1.00", dash]]
    assert table.numeric_columns == [False, True]
    assert format_number(-0.0001, 2, " s") == "0.00 s"


@pytest.mark.parametrize(
    ("module", "library"), [("console", "jinja2"), ("progress", "jinja2"), ("html", "matplotlib")]
)
def test_module_does_not_import_the_library_of_a_larger_install(module, library):
    script = f"import sys, pipelines.reporting.{module}; sys.exit({library!r} in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
