"""One self-contained HTML page. Every text is escaped, and every picture is an image that can run no script."""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.resources import files
from typing import Any
from urllib.parse import quote

import jinja2
import pandas as pd

from pulmo_ray.base.manifest import Output
from pulmo_ray.report.workbook import workbook

PAGE, WORKBOOK = "report.html", "tables.xlsx"
_SHOWN_ROWS = 400
ATTENTION = "Attention is scaled to 0..1 within each case. It shows what the model weighed, not where disease is."


@dataclass(frozen=True)
class Picture:
    """An SVG is also saved as figures/<name>.svg."""

    name: str
    caption: str
    data: bytes
    kind: str = "svg+xml"

    @property
    def source(self) -> str:
        return f"data:image/{self.kind};base64,{base64.b64encode(self.data).decode()}"


@dataclass(frozen=True)
class Linked:
    """A picture in a file beside the page, for pages with too many to hold."""

    path: str
    caption: str

    @property
    def source(self) -> str:
        return f"./{quote(self.path)}"


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    table: pd.DataFrame | None = None
    pictures: Sequence[Picture | Linked] = ()
    level: int = 2


def p_text(p: float) -> str:
    return "" if pd.isna(p) else f"{p:.3f}" if p >= 0.001 else f"{p:.1e}"


def _cell(value: Any) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 10 else f"{value:,.1f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def page_files(figures: Iterable[str] = ()) -> list[str]:
    """The paths that `write_page` writes for a page with these figures."""
    return [PAGE, WORKBOOK, *(f"figures/{name}.svg" for name in figures)]


def write_page(output: Output, title: str, lead: list[str], notes: list[str], sections: list[Section]) -> str:
    """Write report.html with its figures and workbook, and return the page's path.

    The first screen has the `lead`, and then the `notes`: what a reader should be wary of.
    """
    for section in sections:
        for picture in section.pictures:
            if isinstance(picture, Picture) and picture.kind == "svg+xml":
                output.write(f"figures/{picture.name}.svg", picture.data)
    tables, part = [], ""
    for section in sections:
        part = section.title if section.level == 2 else part
        if section.table is not None:
            tables.append((section.title if section.level == 2 else f"{section.title} ({part})", section.table))
    if tables:
        output.write(WORKBOOK, workbook(tables))
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["cell"] = _cell
    template = environment.from_string(files("pulmo_ray.report").joinpath("page.html").read_text("utf-8"))
    facts = {"title": title, "lead": lead, "notes": notes, "shown": _SHOWN_ROWS, "version": version("pulmo-ray")}
    return output.write(PAGE, template.render(sections=sections, has_tables=bool(tables), **facts).encode())
