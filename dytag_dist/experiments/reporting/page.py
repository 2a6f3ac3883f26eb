"""A report: sections of tables and charts, as one HTML file that loads nothing else."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files

import jinja2

from dytag_dist.experiments.reporting.charts import Chart
from dytag_dist.experiments.reporting.tables import Strong, Table
from dytag_dist.storage import Location

PAGE = "report.html"
FIGURES = "figures"


@dataclass(frozen=True)
class PageSection:
    title: str
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    note: str = ""


@dataclass(frozen=True)
class Page:
    kind: str
    name: str
    facts: dict[str, str]
    warnings: list[str]
    sections: list[PageSection]
    config: str  # YAML

    def write(self, folder: Location, formats: Sequence[str] = ()) -> Location:
        """Each chart also goes to a file of its own, as SVG and in `formats`. The page comes last."""
        images = {}
        for chart in (chart for section in self.sections for chart in section.charts):
            contents = chart.render(dict.fromkeys(["svg", *formats]))
            images[chart.name] = b64encode(contents["svg"]).decode()
            for kind, content in contents.items():
                (folder / FIGURES / f"{chart.name}.{kind}").write_bytes(content)
        environment = jinja2.Environment(
            autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        environment.tests["strong"] = lambda cell: isinstance(cell, Strong)
        template = environment.from_string((files(__package__) / "page.html").read_text("utf-8"))
        (folder / PAGE).write_bytes(template.render(page=self, images=images).encode())
        return folder / PAGE
