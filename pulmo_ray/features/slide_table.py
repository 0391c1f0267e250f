"""A store's slides.csv, made from its ledgers, and the locks under which a store is written."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.locks import Share, locked
from pulmo_ray.base.manifest import Output
from pulmo_ray.base.names import base_name
from pulmo_ray.base.records import Recipe
from pulmo_ray.features.ledger import Entry, Ledger, read_sound_ledger
from pulmo_ray.features.store import Store

LISTING = "slides.csv"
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


@contextmanager
def _listing_of(store: Store) -> Iterator[Output]:
    """Take a turn at the files that all of a store's writers share: its ledgers and slides.csv."""
    with locked(store.url, "extract", [Share(group="", items=frozenset([LISTING]))], wait=True):
        output = Output(store.url, "extract")
        output.reserve([LISTING])
        with output.writing():
            output.keep([LISTING])
            yield output


@contextmanager
def open_for_writing(store: Store, command: str, recipes: Iterable[Recipe], slide_ids: Iterable[str]) -> Iterator[None]:
    """Lock these slides of a store. Others may write other slides meanwhile, under the same recipe."""
    ids = frozenset(name.casefold() for name in slide_ids)
    shares = [Share(group=recipe.encoder, terms=recipe.model_dump_json(), items=ids) for recipe in recipes]
    with locked(store.url, command, shares):
        with _listing_of(store):
            pass  # It refuses, before any work, a slides.csv that is not the store's.
        yield


def save_all(ledgers: Collection[Ledger]) -> None:
    """Save the ledgers, and write each store's slides.csv from those of all its encoders."""
    for store in {ledger.store for ledger in ledgers}:
        with _listing_of(store) as output:
            for ledger in ledgers:
                if ledger.store == store:
                    ledger.save()
            files = storage.list_files(storage.join(store.url, "ledger"))
            encoders = [base_name(file.url).removesuffix(".json") for file in files]
            entries = [(name, e, entry) for e in encoders for name, entry in read_sound_ledger(store, e)[1].items()]
            output.write_csv(LISTING, slide_table(entries))


def tally(table: pd.DataFrame) -> str:
    counts = Counter(table["status"])
    states = ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items()))
    return f"{table['tiles'].sum():,} tiles; slides: {states}"
