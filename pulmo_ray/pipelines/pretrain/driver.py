"""The stages of pretraining, in order."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.documents import Format, read_document
from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.format_1_keys import format_1_key
from pulmo_ray.base.manifest import Output, output_folder
from pulmo_ray.base.outcome import Outcome, failures_of, say
from pulmo_ray.base.tables import as_csv
from pulmo_ray.cohort.exposure import seen_of
from pulmo_ray.config.options import flag
from pulmo_ray.config.pretrain import DinoOptions, PretrainConfig
from pulmo_ray.config.slides import DEFAULT_TILE_UM
from pulmo_ray.dino.corpus import Corpus
from pulmo_ray.encoders.adapters import CONFIG, RECORD, WEIGHTS, read_record, write_adapter
from pulmo_ray.encoders.resolve import Encoder, resolve_encoders
from pulmo_ray.pipelines.pretrain.cutting import Cut
from pulmo_ray.pipelines.pretrain.tiles import Tiles
from pulmo_ray.pipelines.pretrain.workers import CHECKPOINT, run_training
from pulmo_ray.pipelines.runtime.nodes import find_workers
from pulmo_ray.pipelines.runtime.paths import require_shared
from pulmo_ray.pipelines.runtime.session import one_session, ray_session
from pulmo_ray.slides.sources import Source
from pulmo_ray.study.pretraining import chosen_slides

FORMAT = Format(1)


def run(config: PretrainConfig) -> Outcome:
    sources, notes = chosen_slides(config)
    say(*notes)  # Seen now, a table that keeps out too little costs no training time.
    return pretrain(config, sources)


def pretrain(config: PretrainConfig, sources: list[Source], barred: frozenset[str] = frozenset()) -> Outcome:
    """Adapt an encoder. Slides whose fingerprints are `barred` are left out, whatever they are called."""
    from pulmo_ray.dino.student import require_vit

    if storage.stat(storage.join(config.out, "config.json")):
        raise InputError(f"{config.out} holds an encoder, which would become an adapter. Use another --out.")
    [encoder] = resolve_encoders([config.encoder], config.weights)
    require_vit(encoder.spec)
    state = ["history.csv", "settings.json", CHECKPOINT, RECORD, WEIGHTS, CONFIG]
    with output_folder(config.out, "pretrain", ["slides.csv"], state) as output:
        return _pretrain(config, encoder, sources, barred, output)


def _pretrain(
    config: PretrainConfig, encoder: Encoder, sources: list[Source], barred: frozenset[str], output: Output
) -> Outcome:
    encoder = _as_begun(encoder, begun := _begun(config.out))
    tiles = Tiles(sources, encoder.spec, config)
    options, settings = _dino_options(config), _settings(config, encoder)
    _require_same_run(settings, begun, config)
    tiles.keep_out(begun.get("failed", {}))
    tiles.require_a_batch()
    notes = []
    with one_session():
        _cut(tiles)
        tiles.require_a_batch()
        cuts = tiles.allowed(barred)
        table = _slide_table(cuts)
        used = table[table["status"] == "done"]
        if used["tiles"].sum() < config.batch:
            raise InputError(f"Without the slides of tested patients, {config.slides} has too few tiles for a batch.")
        settings["slides"] = _content_key(tiles, barred)
        _require_same_run(settings, begun, config)
        output.write_csv("slides.csv", table)
        if not read_record(config.out):
            lost = {cut.url: cut.slides for cut in cuts if not cut.slides[0][2] and not cut.sizes}
            facts = {"settings": settings, "failed": lost, "tile_um": encoder.spec.tile_um}
            storage.write(storage.join(config.out, "settings.json"), FORMAT.encode(facts))
            notes = _train(encoder, cuts, used, options, settings, config)
    lead = (
        f"{encoder.spec.name}: {config.steps:,} steps on {used['tiles'].sum():,} tiles of "
        f"{pluralize(len(used), 'file')}."
    )
    lines = [lead, *notes, f"Use it with --encoder {config.out}"]
    return Outcome("\n".join(lines), table, failures_of(table))


def find_same_run(
    config: PretrainConfig,
    encoder: Encoder,
    sources: list[Source],
    barred: frozenset[str],
    folders: list[str],
    may_cut: bool,
) -> str | None:
    """Find the folder whose run has these settings, and slides of this content.

    Files may have been touched or moved.
    """
    for folder in folders:
        begun = _begun(folder)
        if not begun or not _settings(config, encoder).items() <= begun["settings"].items():
            continue
        tiles = Tiles(sources, _as_begun(encoder, begun).spec, config)
        if may_cut:
            _cut(tiles)
        if not tiles.unfinished() and _content_key(tiles, barred) == begun["settings"].get("slides"):
            return folder
    return None


def _dino_options(config: PretrainConfig) -> DinoOptions:
    return DinoOptions(**config.model_dump(include=set(DinoOptions.model_fields)))


def _settings(config: PretrainConfig, encoder: Encoder) -> dict[str, Any]:
    return _dino_options(config).model_dump() | {"encoder": encoder.digest}


def _cut(tiles: Tiles) -> None:
    if tiles.unfinished():
        with ray_session(tiles.config.address):
            find_workers("cpu")
            require_shared(tiles.folder)
            tiles.cut()


def _content_key(tiles: Tiles, barred: frozenset[str]) -> str:
    used = _slide_table(tiles.allowed(barred)).query("status == 'done'")
    return format_1_key(tiles.cutter, used[["fingerprint", "tiles"]].to_csv(index=False))


def _slide_table(cuts: list[Cut]) -> pd.DataFrame:
    columns = ["slide_id", "path", "fingerprint", "tiles", "reason"]
    table = pd.DataFrame([row for cut in cuts for row in cut.slides], columns=columns)
    status = table["tiles"].gt(0).map({True: "done", False: "empty"}).mask(table["fingerprint"].isna(), "failed")
    return table.assign(status=status)[["slide_id", "status", "tiles", "reason", "path", "fingerprint"]]


def _begun(out: str) -> dict[str, Any]:
    """Read what the folder says of a run that has a checkpoint or an adapter."""
    if not (record := read_record(out)) and not storage.stat(storage.join(out, CHECKPOINT)):
        return {}
    stated = read_document(storage.join(out, "settings.json"), FORMAT) or {"settings": {}}
    return stated | ({"settings": record.settings, "tile_um": record.tile_um} if record else {})


def _as_begun(encoder: Encoder, begun: dict[str, Any]) -> Encoder:
    """Give an encoder the field of view that it had when the run began."""
    tile_um = begun.get("tile_um", DEFAULT_TILE_UM) if begun else encoder.spec.tile_um
    return replace(encoder, spec=replace(encoder.spec, tile_um=tile_um))


def _require_same_run(settings: dict[str, Any], begun: dict[str, Any], config: PretrainConfig) -> None:
    """Refuse a folder that holds another run, so that a changed flag never overwrites days of training."""
    if begun and (changed := [name for name, value in settings.items() if begun["settings"].get(name) != value]):
        names = format_list("its slides or tiling" if name == "slides" else flag(name) for name in changed)
        raise InputError(
            f"{config.out} holds another run, which differs in {names}. Use another --out; "
            f"--tiles {config.tiles or storage.join(config.out, 'tiles')} keeps the tiles."
        )


def _train(
    encoder: Encoder,
    cuts: list[Cut],
    used: pd.DataFrame,
    options: DinoOptions,
    settings: dict[str, Any],
    config: PretrainConfig,
) -> list[str]:
    corpus = Corpus.of({url: sizes for cut in cuts for url, sizes in cut.shards.items()})
    with ray_session(config.address):
        workers = find_workers(config.device)
        for folder in {config.out, config.tiles or config.out}:
            require_shared(folder)
        rows, files = run_training(encoder, corpus, options, workers, config)
    history = pd.DataFrame(rows)
    storage.write(storage.join(config.out, "history.csv"), as_csv(history))
    write_adapter(
        config.out,
        *files,
        seen_of(zip(used["slide_id"], used["fingerprint"], strict=True)),
        base=encoder.folder or config.encoder,
        base_location=config.weights and str(Path(config.weights).expanduser().absolute()),
        base_weights=encoder.digest,
        base_tensors=encoder.tensors,
        tile_um=encoder.spec.tile_um,
        settings=settings,
    )
    if history.empty:
        return []
    seconds = history["step"].diff().fillna(history["step"]) * config.batch / history["tiles_per_s"]
    rate, waiting = config.steps * config.batch / seconds.sum(), (seconds * history["data_wait"]).sum() / seconds.sum()
    losses = f"Loss {rows[0]['loss']:.3f} to {rows[-1]['loss']:.3f}"
    return [f"{losses}; {rate:,.1f} tiles/s, waiting for data {waiting:.1%} of the time."]
