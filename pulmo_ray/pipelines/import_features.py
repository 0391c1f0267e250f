"""`pulmo import`: other tools' feature files -> shards."""

from collections.abc import Iterator
from dataclasses import replace

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, SlideError, format_list
from pulmo_ray.base.format_1_keys import format_1_key
from pulmo_ray.base.names import is_file_name, slide_id_of
from pulmo_ray.base.outcome import Outcome, failures_of, summary
from pulmo_ray.base.patients import SLIDE_COLUMNS
from pulmo_ray.base.progress import progress_bar
from pulmo_ray.base.records import Recipe, with_tile_size_of
from pulmo_ray.base.tables import read_table
from pulmo_ray.base.threads import map_ahead
from pulmo_ray.config.features import ImportConfig
from pulmo_ray.encoders.resolve import store_name
from pulmo_ray.features.foreign import ForeignSlide, find_foreign, read_foreign
from pulmo_ray.features.ledger import Attempt, Entry, Ledger, read_sound_ledger
from pulmo_ray.features.shard import Shard
from pulmo_ray.features.slide_table import open_for_writing, save_all, slide_table, tally
from pulmo_ray.features.store import Store

_CONSTANT = "every feature has one constant value, from which no model can learn"


def run(config: ImportConfig) -> Outcome:
    name, store = store_name(config.encoder), Store(config.out)
    if not is_file_name(name):
        raise InputError(f"--encoder {config.encoder} cannot name a folder. Choose a plain name.")
    slides, scales = find_foreign(config.folder, config.encoder), _scales(config)
    if bad := [slide.files[0].url for slide in slides if not is_file_name(slide.slide_id)]:
        raise InputError(f"These names cannot be slide ids: {format_list(bad)}. Rename the files.")
    attempts = {slide.slide_id: _attempt(slide, scales.get(slide.slide_id, config.mpp)) for slide in slides}
    recipe = _recipe(slides, name, scales, config)
    if (recorded := read_sound_ledger(store, name)[0]) is not None:
        recipe = _as_in_store(recorded, recipe)
    with open_for_writing(store, "import", [recipe], attempts):
        ledger = Ledger(store, recipe)
        left = [slide for slide in slides if not ledger.has_settled(slide.slide_id, attempts[slide.slide_id])]
        try:
            with progress_bar("import", "slides", len(left)) as bar:
                for slide, result in _read_ahead(left, name, scales, config.mpp):
                    _record(ledger, slide, result, attempts[slide.slide_id])
                    bar.update()
        finally:
            save_all([ledger])
    table = slide_table((slide.slide_id, name, ledger.entries[slide.slide_id]) for slide in slides)
    files = {"features": store.url, "slides": storage.join(store.url, "slides.csv")}
    lines = [f"{name}: {tally(table)}"]
    if len(constant := table[table["reason"] == _CONSTANT]):
        lines.append(f"In {format_list(constant['slide_id'])}, {_CONSTANT}.")
    return Outcome(summary(lines, **files), table, failures_of(table))


def _recipe(slides: list[ForeignSlide], name: str, scales: dict[str, float], config: ImportConfig) -> Recipe:
    """The first features that can be read give the recipe."""
    reasons = []
    for slide in slides:
        try:
            info = read_foreign(slide, name, scales.get(slide.slide_id, config.mpp)).info
        except SlideError as error:
            reasons.append(f"{slide.slide_id}: {error}")
            continue
        if info.tiles:
            return info.recipe
        reasons.append(f"{slide.slide_id}: no tiles")
    raise InputError(f"No file in {config.folder} is usable. {format_list(reasons, 3)}.")


def _as_in_store(known: Recipe, found: Recipe) -> Recipe:
    """A store whose recipe is unknown takes features that state theirs, and a tile size that is nearly its own."""
    if known.is_unknown:
        found = Recipe(**found.model_dump(include={"encoder", "tile_um", "imported_from", "imported_width"}))
    return with_tile_size_of(known, found)


def _scales(config: ImportConfig) -> dict[str, float]:
    if not config.scales:
        return {}
    table = read_table(config.scales, [*SLIDE_COLUMNS, "mpp"])
    ids, scales = table.texts(table.require(*SLIDE_COLUMNS)), table.numbers(column := table.require("mpp"))
    table.refuse(scales <= 0, column, "µm per pixel must be above 0")
    return dict(zip(ids.map(slide_id_of), scales.tolist(), strict=True))


def _attempt(slide: ForeignSlide, mpp: float | None) -> Attempt:
    stamp = format_1_key(slide.files, mpp)[:24]
    return Attempt(path=slide.files[0].url, bytes=slide.files[0].size, stamp=stamp)


def _read_ahead(
    slides: list[ForeignSlide], name: str, scales: dict[str, float], mpp: float | None
) -> Iterator[tuple[ForeignSlide, Shard | SlideError]]:
    def read(slide: ForeignSlide) -> tuple[ForeignSlide, Shard | SlideError]:
        try:
            return slide, read_foreign(slide, name, scales.get(slide.slide_id, mpp))
        except SlideError as error:
            return slide, error

    return map_ahead(read, slides)


def _record(ledger: Ledger, slide: ForeignSlide, result: Shard | SlideError, attempt: Attempt) -> None:
    if isinstance(result, SlideError):
        ledger.refuse_namesake(slide.slide_id, attempt)
        ledger.note(slide.slide_id, Entry(status="failed", reason=str(result), attempt=attempt))
    elif not result.info.tiles:
        ledger.note(slide.slide_id, Entry(status="empty", reason="the file has no tiles", attempt=attempt))
    else:
        recipe = _as_in_store(ledger.recipe, result.info.recipe)
        ledger.recipe.require_same(recipe, attempt.path, "Import it under another --encoder name.")
        is_constant = result.embeddings.min() == result.embeddings.max()
        shard = replace(result, info=result.info.model_copy(update={"recipe": recipe}))
        ledger.publish(shard, attempt, _CONSTANT if is_constant else "")
