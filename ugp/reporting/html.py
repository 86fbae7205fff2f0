"""Self-contained HTML reports, and the CSV, LaTeX and PDF files beside them."""

import base64
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from ugp.errors import BadInputError
from ugp.reporting.figures import RenderedFigure
from ugp.reporting.latex import format_tabular
from ugp.storage.atomic_io import write_atomically

_GENERATOR_TAG = '<meta name="generator" content="ugp">'


@dataclass(frozen=True)
class Table:
    """The first `text_columns` are aligned left, and the rest right.

    `name` replaces the section's title in the name of its file, and labels a collapsed table.
    """

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    name: str = ""
    is_collapsed: bool = False


@dataclass(frozen=True)
class CaptionedFigure:
    rendered: RenderedFigure
    caption: str

    @property
    def data_url(self) -> str:
        return f"data:image/svg+xml;base64,{base64.b64encode(self.rendered.svg).decode()}"


Part = str | Table | CaptionedFigure


@dataclass(frozen=True)
class Section:
    """A string among the `parts` is a paragraph."""

    title: str
    parts: Sequence[Part]


def check_report_directory(out: Path, csv_headings: Sequence[str]) -> None:
    """Raise if `out` has a `results.csv` or `report.html` that ugp did not write."""
    if out.exists() and not out.is_dir():
        raise BadInputError(f"--out should name a directory, not the file {out}")
    _check_replaceable(out / "results.csv", ",".join(csv_headings))
    _check_replaceable(out / "report.html", _GENERATOR_TAG)


def _check_replaceable(path: Path, signature: str) -> None:
    if path.exists():
        with path.open("rb") as file:
            if signature.encode() not in file.read(256):
                raise BadInputError(f"{path} is not a report of ugp's; move it away first")


def write_page(path: Path, title: str, sections: Sequence[Section]) -> None:
    """Write the page, and each table as LaTeX and each figure as PDF into `report-files`."""
    (directory := path.with_name("report-files")).mkdir(exist_ok=True)
    counts = Counter[str]()
    for section, part in ((one, part) for one in sections for part in one.parts):
        if isinstance(part, Table):
            name, suffix = part.name or section.title, ".tex"
            content = format_tabular(part.headings, part.rows, part.text_columns).encode()
        elif isinstance(part, CaptionedFigure):
            name, suffix, content = section.title, ".pdf", part.rendered.pdf
        else:
            continue
        stem = re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")[:80]
        counts[stem + suffix] += 1
        stem += f"_{counts[stem + suffix]}" * (counts[stem + suffix] > 1)
        write_atomically(directory / (stem + suffix), content)
    template = jinja2.Template(
        Path(__file__).with_name("report.html").read_text("utf-8"), autoescape=True
    )
    write_atomically(path, template.render(title=title, sections=sections).encode())


def write_csv(path: Path, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(headings)
    writer.writerows(map(_escape_formula, row) for row in rows)
    write_atomically(path, text.getvalue().encode())


def _escape_formula(cell: object) -> object:
    """Prefix a quote to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
