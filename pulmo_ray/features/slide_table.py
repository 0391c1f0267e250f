"""A store's slides.csv, made from its ledgers."""

from collections import Counter
from collections.abc import Collection, Iterable

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.names import base_name
from pulmo_ray.base.tables import write_csv
from pulmo_ray.features.ledger import Entry, Ledger, read_ledger

_COLUMNS = ["slide_id", "encoder", "status", "tiles", "dropped_tiles", "mpp", "reader", "reason", "precision", "path"]


def slide_table(entries: Iterable[tuple[str, str, Entry]]) -> pd.DataFrame:
    """The rows of slides.csv, from slide id, encoder and entry."""
    rows = []
    for slide_id, encoder, entry in entries:
        shard = entry.shard if entry.status == "done" else None
        facts = (0, 0, entry.mpp, entry.reader, entry.reason, None)
        if shard:
            reason = f"{shard.dropped_tiles} damaged tiles were dropped" if shard.dropped_tiles else entry.reason
            facts = (shard.tiles, shard.dropped_tiles, shard.origin.mpp, shard.reader, reason, shard.precision)  # type: ignore[assignment]
        rows.append((slide_id, encoder, entry.status, *facts, entry.attempt.path))
    return pd.DataFrame(rows, columns=_COLUMNS).sort_values(["slide_id", "encoder"], ignore_index=True)


def save_all(ledgers: Collection[Ledger]) -> None:
    """Save the ledgers, and write each store's slides.csv from those of all its encoders."""
    for ledger in ledgers:
        ledger.save()
    for store in {ledger.store for ledger in ledgers}:
        files = storage.list_files(storage.join(store.url, "ledger"))
        encoders = [base_name(file.url).removesuffix(".json") for file in files]
        entries = [(name, e, entry) for e in encoders for name, entry in read_ledger(store, e)[1].items()]
        write_csv(storage.join(store.url, "slides.csv"), slide_table(entries))


def tally(table: pd.DataFrame) -> str:
    counts = Counter(table["status"])
    states = ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items()))
    return f"{table['tiles'].sum():,} tiles; slides: {states}"
