"""`pulmo export`: shards -> the h5 files of TRIDENT and CLAM."""

from concurrent.futures import ThreadPoolExecutor

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import SlideError, many
from pulmo_ray.base.outcome import Outcome
from pulmo_ray.config.features import ExportConfig
from pulmo_ray.encoders.resolve import store_name
from pulmo_ray.features.export import as_h5, is_our_h5
from pulmo_ray.features.ledger import failed_slides
from pulmo_ray.features.shard import read_shard
from pulmo_ray.features.store import Store
from pulmo_ray.pipelines.runtime.progress import progress_bar


def run(config: ExportConfig) -> Outcome:
    store = Store(config.store)
    found = store.select(store_name(config.encoder) if config.encoder else None)
    stale = {encoder: failed_slides(store, encoder) for encoder in found}

    def export(item: tuple[str, str]) -> dict[str, str]:
        encoder, slide_id = item
        row = {"slide_id": slide_id, "encoder": encoder, "path": "", "reason": ""}
        if slide_id in stale[encoder]:
            return row | {"reason": "its last extraction failed, so its features may be out of date"}
        url = storage.join(config.out, f"features_{encoder}", f"{slide_id}.h5")
        if storage.stat(url) and not is_our_h5(storage.read(url)):
            return row | {"reason": f"{url} is another tool's file, and is left as it is. Use another --out"}
        try:
            storage.write(url, as_h5(read_shard(found[encoder][slide_id].url)))
        except SlideError as error:
            return row | {"reason": str(error)}
        return row | {"path": url}

    items, rows = [(encoder, slide_id) for encoder, files in found.items() for slide_id in files], []
    with ThreadPoolExecutor(4) as pool, progress_bar("export", "slides", len(items)) as bar:
        for row in pool.map(export, items):
            rows.append(row)
            bar.update()
    table = pd.DataFrame(rows)
    written = table[table["reason"] == ""].groupby("encoder").size()
    lines = [
        f"{name}: {many(count, 'slide')} in {storage.join(config.out, f'features_{name}')}"
        for name, count in written.items()
    ]
    return Outcome("\n".join(lines), table, [f"{row['slide_id']}: {row['reason']}" for row in rows if row["reason"]])
