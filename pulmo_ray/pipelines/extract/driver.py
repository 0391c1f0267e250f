"""The stages of an extraction, in order."""

import time

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import format_list, pluralize
from pulmo_ray.base.outcome import Outcome, failures_of, none_usable, summary
from pulmo_ray.base.records import Recipe
from pulmo_ray.config.slides import ExtractConfig
from pulmo_ray.encoders.resolve import Encoder, recipe_of, resolve_encoders
from pulmo_ray.features.ledger import KEPT, REDONE, stored_recipe
from pulmo_ray.features.slide_table import open_for_writing, slide_table, tally
from pulmo_ray.features.store import Store
from pulmo_ray.pipelines.extract.extraction import Extraction
from pulmo_ray.slides.sources import Source, find_slides, require_distinct

_PRINTED = 10


def run(config: ExtractConfig) -> Outcome:
    return extract(config, *find_slides(config))


def recipe_in(store: Store, encoder: Encoder, config: ExtractConfig, like: Store | None = None) -> Recipe:
    """Make the recipe by which features join those in a store. A new store takes after the store `like`."""
    name = encoder.spec.name
    return recipe_of(encoder, config, stored_recipe(store, name) or (stored_recipe(like, name) if like else None))


def extract(config: ExtractConfig, sources: list[Source], notes: list[str], like: Store | None = None) -> Outcome:
    started = time.perf_counter()
    require_distinct(sources, config.slides)
    store, extraction = Store(config.out), Extraction(config)
    encoders = resolve_encoders(config.encoder, config.weights)
    recipes = [recipe_in(store, encoder, config, like) for encoder in encoders]
    with open_for_writing(store, "extract", recipes, (source.slide_id for source in sources)):
        for encoder, recipe in zip(encoders, recipes, strict=True):
            extraction.add(encoder.spec.name, encoder, recipe, store)
        ledgers = extraction.ledgers
        outdated = {s.slide_id for s in sources if any(ledger.is_outdated(s.slide_id) for ledger in ledgers.values())}
        encoded = extraction.run(sources)

    table = slide_table((s.slide_id, name, ledgers[name].entries[s.slide_id]) for s in sources for name in ledgers)
    failures, listing = failures_of(table), storage.join(store.url, "slides.csv")
    if failures and not (table["status"] == "done").any():
        raise none_usable(failures, listing)
    lines = [f"{name}: {tally(rows)}" for name, rows in table.groupby("encoder")]
    notes = [*notes, *_upgrade_notes(table[table["slide_id"].isin(outdated)])]
    remarked = table[
        (table["status"] == "done") & ~table["reason"].isin(["", KEPT, REDONE]) & ~table["dropped_tiles"].gt(0)
    ]
    notes += [
        f"{row.slide_id}: {row.reason}." for row in remarked.drop_duplicates("slide_id").head(_PRINTED).itertuples()
    ]
    if dropped := table.groupby("slide_id")["dropped_tiles"].max().sum():
        notes.append(f"Dropped {pluralize(dropped, 'damaged tile')}.")
    seconds = time.perf_counter() - started
    work = f"Encoded {encoded:,} tiles in {seconds:.0f} s ({encoded / seconds:,.0f} tiles/s)."
    lines += [*notes, work if encoded else "Nothing new to encode."]
    return Outcome(summary(lines, features=store.url, slides=listing), table, failures)


def _upgrade_notes(rows: pd.DataFrame) -> list[str]:
    """Say what became of the slides whose tiles an earlier tissue finder had chosen."""
    outcomes = {
        "kept, with nearly the same tiles": rows["reason"] == KEPT,
        "extracted again, with other tiles": (rows["status"] == "done") & (rows["reason"] != KEPT),
        "without tissue": rows["status"] == "empty",
    }
    slides = {outcome: rows.loc[chosen, "slide_id"].unique() for outcome, chosen in outcomes.items()}
    return [
        f"With the new tissue finder, {pluralize(len(ids), 'slide is', 'slides are')} {outcome}: "
        f"{format_list(ids, _PRINTED)}."
        for outcome, ids in slides.items()
        if len(ids)
    ]
