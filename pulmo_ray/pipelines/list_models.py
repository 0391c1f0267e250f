"""`pulmo list`: the encoders and aggregators."""

import pandas as pd

from pulmo_ray.base.outcome import Outcome
from pulmo_ray.config.options import Options
from pulmo_ray.encoders.catalogue import CATALOGUE
from pulmo_ray.encoders.resolve import OTHER_FORMS
from pulmo_ray.mil.registry import AGGREGATORS


def run(config: Options) -> Outcome:
    encoders = pd.DataFrame(
        {
            "encoder": spec.name,
            "width": spec.width,
            "tile µm": int(spec.tile_um),
            "weights": f"{spec.repo}{' (gated)' * spec.gated}" if spec.repo else "from its authors",
            "licence": spec.licence,
        }
        for spec in CATALOGUE.values()
    )
    aggregators = pd.DataFrame(
        {
            "aggregator": name,
            "description": spec.description + (f"; needs {spec.weights}" if spec.weights else ""),
            "settings": " ".join(f"{key}={value}" for key, value in spec.settings().model_dump().items()),
        }
        for name, spec in AGGREGATORS.items()
    )
    also = f"Also as encoders: {OTHER_FORMS}."
    tables = {"encoder": encoders, "aggregator": aggregators}
    table = pd.concat(
        [rows.rename(columns={kind: "name"}).assign(kind=kind) for kind, rows in tables.items()], ignore_index=True
    )
    return Outcome(f"{as_text(encoders)}\n{also}\n\n{as_text(aggregators)}", table)


def as_text(table: pd.DataFrame) -> str:
    rows = [list(table), *table.astype(str).to_numpy().tolist()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
