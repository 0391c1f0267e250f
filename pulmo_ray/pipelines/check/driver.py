"""The stages of a check, in order."""

import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from typing import IO

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.cache import cache_home
from pulmo_ray.base.errors import CRASHED, format_list, pluralize
from pulmo_ray.base.manifest import Output, output_folder
from pulmo_ray.base.outcome import Outcome, none_usable, summary
from pulmo_ray.base.progress import progress_bar
from pulmo_ray.base.records import INKED
from pulmo_ray.cohort.findings import LabelCheck
from pulmo_ray.config.slides import CheckConfig
from pulmo_ray.pipelines.check.workers import Look, look_at
from pulmo_ray.pipelines.runtime.nodes import find_workers
from pulmo_ray.pipelines.runtime.paths import require_visible
from pulmo_ray.pipelines.runtime.resources import readers_alone
from pulmo_ray.pipelines.runtime.session import ray_session
from pulmo_ray.pipelines.runtime.stream import stream
from pulmo_ray.report.page import Picture, Section, page_files, write_page
from pulmo_ray.slides.outliers import score_outliers
from pulmo_ray.slides.preview import edited_masks, names_own_masks
from pulmo_ray.slides.sources import (
    MAX_READERS,
    Source,
    are_few,
    collisions,
    describe_collision,
    find_slides,
    with_masks,
)

_COLUMNS = [
    *("slide_id", "status", "reader", "scanner", "width", "height", "mpp", "mpp_source", "tissue", "tissue_mm2"),
    *("ink", "tile_px", "tiles", "focus", "colour", "stain_strength", "red_absorbed", "blue_absorbed"),
    *("outlier_score", "outlier", "reason", "path", "fingerprint"),
]
_SHOWN_COLUMNS = [
    *("slide_id", "status", "reader", "scanner", "width", "height", "mpp", "tissue_mm2", "ink", "tiles", "focus"),
    *("stain_strength", "outlier"),
]
_SHEET_SLIDES, _PRINTED_FINDINGS = 3000, 12


def run(config: CheckConfig) -> Outcome:
    takes_own_masks = names_own_masks(config.masks, config.out)
    sources, notes = find_slides(config.model_copy(update={"masks": None}) if takes_own_masks else config)
    return check(config, sources, notes)


def check(config: CheckConfig, sources: list[Source], notes: list[str]) -> Outcome:
    labels = LabelCheck(config.labels, config, [source.slide_id for source in sources]) if config.labels else None
    with output_folder(config.out, "check", ["slides.csv", "findings.csv", *page_files()]) as output:
        edited = {}
        if output.has_earlier_run or names_own_masks(config.masks, config.out):
            edited = edited_masks(output.path("masks"))
        output.disown(f"masks/{name}.png" for name in edited)
        names = _picture_names(with_masks(sources, edited))
        output.reserve(f"masks/{name}.png" for name in names.values() if name not in edited)
        output.reserve(f"previews/{name}.jpg" for name in names.values())
        if used := sorted(edited.keys() & set(names.values())):
            notes = [*notes, f"Used the edited masks of {format_list(used)}, and left them as they are."]
        outcome = _check(config, names, edited.keys(), labels, notes, output)
    if not outcome.table["tissue"].notna().any():
        raise none_usable(outcome.failures, output.path("slides.csv"))
    return outcome


def _check(
    config: CheckConfig,
    names: dict[Source, str],
    edited: Collection[str],
    labels: LabelCheck | None,
    notes: list[str],
    output: Output,
) -> Outcome:
    with tempfile.TemporaryFile(dir=cache_home()) as spool:
        rows, remarked = [], []
        for name, look in _looks(names, config):
            if "mask" in look.pictures and name not in edited:
                output.write(f"masks/{name}.png", look.pictures["mask"])
            if "preview" in look.pictures:
                output.write(f"previews/{name}.jpg", look.pictures["preview"])
            # Thumbnails wait on disk until it is known which slides stand out.
            place = {"name": name, "start": spool.tell(), "bytes": spool.write(look.pictures.get("thumbnail", b""))}
            rows.append({"slide_id": look.source.slide_id, "path": look.source.url} | look.row | place)
            remarked += [("layout", f"{look.source.slide_id}: {note}.") for note in look.notes]
        table = pd.DataFrame(rows, columns=[*_COLUMNS, "name", "start", "bytes"])
        table = table.sort_values(["slide_id", "path"], ignore_index=True)
        table = table.astype(dict.fromkeys(["width", "height", "tile_px"], "Int64") | {"ink": float, "focus": float})
        table[["outlier_score", "outlier"]] = score_outliers(table[table["status"] != "failed"])
        table["outlier"] = table["outlier"].fillna("")
        sheet = _contact_sheet(table, spool)
    table = table[_COLUMNS]
    found = [*_findings(table, list(names)), *sorted(remarked), *(labels.findings(table) if labels else ())]
    found += [("files", note) for note in notes]
    findings = pd.DataFrame(found, columns=["kind", "finding"])

    listing = output.write_csv("slides.csv", table)
    output.write_csv("findings.csv", findings)
    states = ", ".join(f"{count:,} {status}" for status, count in table["status"].value_counts().items())
    lead = f"{pluralize(len(table), 'slide')}: {states}; {table['tiles'].sum():,} tiles."
    legend = "Outliers come first. Green outlines tissue, and yellow marks ink. previews/ has every slide, larger."
    sections = [
        Section("Findings", "" if found else "None.", findings if found else None),
        Section("Contact sheet", legend, pictures=sheet),
        Section("Slides", table=table[_SHOWN_COLUMNS]),
    ]
    page = write_page(output, "Slide check", [lead], [], sections)
    failures = [text for kind, text in found if kind in ("failed", "collision")]
    remarks = [text for kind, text in found if kind not in ("failed", "collision")]
    more = [f"and {len(remarks) - _PRINTED_FINDINGS} more findings"] if len(remarks) > _PRINTED_FINDINGS else []
    lines = [lead, *remarks[:_PRINTED_FINDINGS], *more]
    return Outcome(summary(lines, slides=listing, report=page), table, failures)


def _contact_sheet(table: pd.DataFrame, thumbnails: IO[bytes]) -> list[Picture]:
    """Make the thumbnails of the report. Slides that failed come first, and then those that stand out most."""
    ranked = table[table["bytes"] > 0].sort_values("outlier_score", ascending=False, kind="stable", na_position="first")
    pictures = []
    for row in ranked.head(_SHEET_SLIDES).itertuples():
        lines = [
            row.name,
            "Failed" if row.status == "failed" else row.outlier.capitalize(),
            f"{row.reader}, {row.mpp:.3g} µm/px",
        ]
        lines.append(f"{row.tiles:,} tiles, {row.tissue_mm2:.1f} mm²" + (f", ink {row.ink:.0%}" if row.ink > 0 else ""))
        thumbnails.seek(row.start)
        pictures.append(Picture(row.name, "\n".join(filter(None, lines)), thumbnails.read(row.bytes), "jpeg"))
    return pictures


def _picture_names(sources: list[Source]) -> dict[Source, str]:
    """Name each slide's pictures by its id, numbered where ids collide."""
    names: dict[Source, str] = {}
    seen = Counter[str]()
    for source in sources:
        seen[source.slide_id.casefold()] += 1
        count = seen[source.slide_id.casefold()]
        names.setdefault(source, source.slide_id if count == 1 else f"{source.slide_id} ({count})")
    return names


def _looks(names: dict[Source, str], config: CheckConfig) -> Iterator[tuple[str, Look]]:
    """Each slide's look, with the name for its pictures."""
    sources, left = list(names), dict(names)
    remote = any(storage.is_remote(source.url) for source in sources)
    with ray_session(config.address, are_few(sources)), progress_bar("check", "slides", len(left)) as bar:
        find_workers("cpu")
        require_visible(file for source in sources for file in source.files)
        for skipped in range(MAX_READERS):
            read = partial(look_at, config=config, skip_readers=skipped)
            for look in stream(lambda: list(left), read, readers_alone(remote)):
                if look.source in left:
                    bar.update()
                    yield left.pop(look.source), look
    for source, name in left.items():
        yield name, Look(source, {"status": "failed", "tiles": 0, "reason": CRASHED})


def _findings(table: pd.DataFrame, sources: list[Source]) -> Iterator[tuple[str, str]]:
    for group in collisions(sources):
        yield "collision", describe_collision(group)
    for _, group in table[table["fingerprint"].duplicated(keep=False)].groupby("fingerprint"):
        yield "duplicate", f"Duplicate files, with the same content: {format_list(group['path'], 10)}."
    for row in table[table["reason"] != ""].itertuples():
        yield "damaged" if row.status == "ok" else row.status, f"{row.slide_id}: {row.reason}"
    if len(inked := table[table["ink"] >= INKED]):
        yield "ink", f"Pen marks, which can reveal a label: {format_list(inked['slide_id'])}."
    ranked = table.sort_values("outlier_score", ascending=False, kind="stable")
    for reason in ("blurred", "unusual colour", "pale", "dark", "little tissue"):
        if len(odd := ranked[ranked["outlier"].str.contains(reason)]):
            yield "outlier", f"{reason.capitalize()}, beside the other slides: {format_list(odd['slide_id'], 10)}."
