"""`pulmo export`: shards -> the files of TRIDENT and CLAM, or a table of slide embeddings."""

from collections.abc import Iterator

import pandas as pd

from pulmo_ray.base.documents import key_for
from pulmo_ray.base.errors import SlideError, pluralize
from pulmo_ray.base.locks import locked
from pulmo_ray.base.manifest import Output
from pulmo_ray.base.outcome import Outcome
from pulmo_ray.base.progress import progress_bar
from pulmo_ray.base.storage import File, identity, join
from pulmo_ray.base.threads import map_ahead
from pulmo_ray.config.features import ExportConfig
from pulmo_ray.encoders.resolve import store_name
from pulmo_ray.features.bags import usable_shards
from pulmo_ray.features.export import LAYOUTS, slide_means
from pulmo_ray.features.ledger import failed_slides
from pulmo_ray.features.shard import read_shard
from pulmo_ray.features.store import Store


def run(config: ExportConfig) -> Outcome:
    store = Store(config.store)
    found = store.select(store_name(config.encoder) if config.encoder else None)
    if config.layout == "table":
        return _export_tables(store, found, config)
    rows = []
    with locked(config.out, "export"), progress_bar("export", "slides", sum(map(len, found.values()))) as bar:
        outputs = {encoder: _output(store, encoder, files, config) for encoder, files in found.items()}
        for encoder, files in found.items():
            with outputs[encoder].writing() as output:
                for row in _export(store, encoder, files, config.layout, output):
                    rows.append(row)
                    bar.update()
    table = pd.DataFrame(rows)
    written = table[table["reason"] == ""].groupby("encoder").size()
    lines = [
        f"{name}: {pluralize(n, 'slide')} in {join(config.out, f'features_{name}')}" for name, n in written.items()
    ]
    return Outcome("\n".join(lines), table, [f"{row['slide_id']}: {row['reason']}" for row in rows if row["reason"]])


def _export_tables(store: Store, found: dict[str, dict[str, File]], config: ExportConfig) -> Outcome:
    """Write a table for each encoder. The outcome's own has them all."""
    tables, lines = [], []
    with locked(config.out, "export"):
        for encoder, files in found.items():
            infos, notes = usable_shards(store, encoder, files)
            output = Output(
                config.out, "export", name=f"export-{key_for(store=identity(store.url), table=encoder)[:16]}"
            )
            output.disown(output.recognised)
            output.reserve([path := f"slides_{encoder}.parquet"])
            tables.append(slide_means(encoder, {name: files[name] for name in infos}))
            with output.writing():
                lines += [
                    f"{encoder}: {pluralize(len(infos), 'slide')} in {output.write(path, tables[-1].to_parquet())}"
                ]
            lines += notes
    return Outcome("\n".join(lines), pd.concat(tables, ignore_index=True))


def _paths(encoder: str, slide_id: str, layout: str) -> list[str]:
    return [f"features_{encoder}/{pattern.format(slide_id)}" for pattern in LAYOUTS[layout]]


def _output(store: Store, encoder: str, files: dict[str, File], config: ExportConfig) -> Output:
    """Reserve the files of one encoder's export.

    Several stores and encoders may be exported to one folder, so each has a manifest of its own.
    """
    key = key_for(store=identity(store.url), encoder=encoder, layout=config.layout)
    output = Output(config.out, "export", name=f"export-{key[:16]}")
    paths = {path for slide_id in files for path in _paths(encoder, slide_id, config.layout)}
    output.disown(output.recognised - paths)
    output.reserve(paths)
    return output


def _export(
    store: Store, encoder: str, files: dict[str, File], layout: str, output: Output
) -> Iterator[dict[str, str]]:
    failed = failed_slides(store, encoder)

    def convert(slide_id: str) -> list[bytes] | SlideError:
        if slide_id in failed:
            return SlideError("its last extraction failed, so its features may be out of date")
        try:
            shard = read_shard(files[slide_id].url)
            return [encode(shard) for encode in LAYOUTS[layout].values()]
        except SlideError as error:
            return error

    for slide_id, result in zip(files, map_ahead(convert, list(files)), strict=True):
        row = {"slide_id": slide_id, "encoder": encoder, "path": "", "reason": ""}
        if isinstance(result, SlideError):
            yield row | {"reason": str(result)}
        else:
            written = list(map(output.write, _paths(encoder, slide_id, layout), result))
            yield row | {"path": written[0]}
