"""Find the lists of cases that a folder holds: of predictions, stores, checks, or else of slides."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, SlideError
from pulmo_ray.base.names import PATH_COLUMNS, base_name
from pulmo_ray.base.records import TissueSettings
from pulmo_ray.base.spelling import fold_spelling
from pulmo_ray.base.storage import File
from pulmo_ray.base.tables import read_table
from pulmo_ray.config.slides import SlideOptions, TilingOptions
from pulmo_ray.config.viewer import ViewConfig
from pulmo_ray.features.bag_list import BAG_LIST, BagList, read_bag_list
from pulmo_ray.features.ledger import read_ledger
from pulmo_ray.features.store import Store
from pulmo_ray.slides.sources import Source, find_slides, require_distinct, source_at

REPORT = "report.html"
_SHOWN = ["patient_id", "label", "time", "event", "call", "probability", "rule", "risk", "prediction", "focus_mm"]
_SHOWN += ["fold", "triage", "unfamiliar", "status", "tiles", "outlier"]


@dataclass(frozen=True)
class KnownSlide:
    """What a result says of a slide: where it was, its size in bytes then, and why it had no features."""

    path: str = ""
    size: int | None = None
    mpp: float | None = None
    status: str = ""
    tiles: int | None = None
    reason: str = ""


@dataclass(frozen=True)
class MapSource:
    """The store and model that make a list's maps. With `is_cross_validated`, each case has a fold of its own."""

    store: str
    encoder: str
    model: str
    fold: int | None
    is_cross_validated: bool


@dataclass(frozen=True)
class CaseList:
    """The cases of one result.

    Attributes:
        table: The columns to show, as text, by case id.
        bags: Each case's slides.
        masks: A folder that may hold the slides' tissue masks.
        saved_maps: The tables of attention that `predict` wrote, by slide.
        remark: What the user should know of the whole list.
    """

    table: pd.DataFrame
    bags: dict[str, list[str]]
    slides: dict[str, KnownSlide]
    tissue: TissueSettings = field(default_factory=lambda: TilingOptions().tissue)
    masks: str | None = None
    maps: MapSource | None = None
    saved_maps: dict[str, str] = field(default_factory=dict)
    remark: str = ""

    def errors(self) -> pd.Series:
        """Tell which cases were called wrongly."""
        if not {"label", "call", "probability"} <= set(self.table):
            return pd.Series(False, self.table.index)
        label, call = (self.table[name].map(fold_spelling) for name in ("label", "call"))
        return (label != "") & (call != "") & (label != call)


def _of_slides(slides: dict[str, KnownSlide]) -> CaseList:
    rows = [(slide.status, "" if slide.tiles is None else str(slide.tiles)) for slide in slides.values()]
    return CaseList(pd.DataFrame(rows, list(slides), ["status", "tiles"]), {name: [name] for name in slides}, slides)


def _of_store(url: str, encoders: Iterable[str]) -> CaseList:
    """List a store's slides. Of several encoders, the first that tried a slide speaks for it."""
    slides, tissue = dict[str, KnownSlide](), None
    for encoder in encoders:
        recipe, entries = read_ledger(Store(url), encoder)
        tissue = tissue or (recipe.tissue if recipe else None)
        for name, entry in entries.items():
            shard, was = entry.shard, entry.attempt
            path = "" if recipe and recipe.imported_from else was.path
            mpp, tiles = (shard.origin.mpp, shard.tiles) if shard else (entry.mpp, 0)
            size, reason = (was.bytes, "") if entry.status == "done" else (None, entry.reason)
            slides.setdefault(name, KnownSlide(path, size, mpp, entry.status, tiles, reason))
    return replace(_of_slides(dict(sorted(slides.items()))), tissue=tissue or TilingOptions().tissue)


def _of_check(folder: str) -> CaseList:
    table = read_table(storage.join(folder, "slides.csv"), ["slide_id", *PATH_COLUMNS])
    cells, scales = table.cells, table.numbers(table.require("mpp"), optional=True)
    slides = {
        row.slide_id: KnownSlide(row.path, None, mpp if mpp > 0 else None, row.status, reason=row.reason)
        for row, mpp in zip(cells.itertuples(), scales.tolist(), strict=True)
    }
    shown = cells.drop_duplicates("slide_id", keep="last").set_index("slide_id")
    return replace(_of_slides(slides), table=shown, masks=storage.join(folder, "masks"))


def _prediction_rows(folder: str) -> pd.DataFrame:
    """Read predictions.csv, and add the probability of each call. A table without rows is one of no answers."""
    if len(storage.read(url := storage.join(folder, "predictions.csv")).splitlines()) < 2:
        return pd.DataFrame()
    table = read_table(url, ["sample_id", "label", "call"])
    rows = table.cells.set_index(table.texts(table.require("sample_id", "slide_id")))
    chances = rows.filter(regex="^prob_").rename(columns=lambda name: name.removeprefix("prob_"))
    if len(chances.columns):
        if "call" not in rows:
            rows["call"] = pd.DataFrame({c: table.numbers(f"prob_{c}") for c in chances}, rows.index).idxmax(axis=1)
        called = zip(chances.to_dict("records"), rows["call"], strict=True)
        rows["probability"] = [own.get(call, "") for own, call in called]
    if {"positive", "threshold"} <= set(rows):  # It explains a call whose probability is under a half.
        rows["rule"] = rows["positive"] + " from " + [f"{cut:.3f}" for cut in table.numbers("threshold", optional=True)]
    if "unfamiliar" in rows:
        rows["unfamiliar"] = rows["unfamiliar"].map(fold_spelling).map({"true": "yes"}).fillna("")
    return rows[~rows.index.duplicated()]


class Folder:
    """The folder that is being viewed. Its lists are named by their subfolders, and read when they are first shown."""

    def __init__(self, config: ViewConfig) -> None:
        self.config, self.url = config, config.folder
        files = [] if storage.stat(self.url) else storage.list_files(self.url)
        self._files = {file.url.removeprefix(f"{self.url}/"): file for file in files}
        self._read: dict[str, CaseList] = {}
        is_folder = config.slides and not storage.stat(config.slides)
        self._given_encoders = list(Store(config.slides).shards()) if config.slides and is_folder else []
        self._given = self._sources_in(config.slides) if config.slides and not self._given_encoders else {}
        self.lists = self._results()
        if not self.lists and REPORT not in self._files:
            self._given = self._sources_in(self.url)
            self.lists = {"": partial(_of_slides, {name: KnownSlide() for name in sorted(self._given)})}

    def _sources_in(self, url: str) -> dict[str, Source]:
        sources, _ = find_slides(SlideOptions(slides=url, mpp=self.config.mpp))
        require_distinct(sources, url)
        return {source.slide_id: source for source in sources}

    def _path(self, name: str) -> str:
        return storage.join(self.url, name) if name else self.url

    def _has(self, name: str, file: str) -> bool:
        return f"{name}/{file}".lstrip("/") in self._files

    @cached_property
    def _stores(self) -> dict[str, list[str]]:
        """The encoders of each store in the folder."""
        stores: dict[str, list[str]] = {}
        for path in self._files:
            *above, file = path.split("/")
            if above[-1:] == ["ledger"] and file.endswith(".json"):
                stores.setdefault("/".join(above[:-1]), []).append(file.removesuffix(".json"))
        return stores

    def _results(self) -> dict[str, Callable[[], CaseList]]:
        folders = sorted({path.rpartition("/")[0] for path in self._files})
        lists: dict[str, Callable[[], CaseList]] = {}
        for name in folders:
            if self._has(name, "predictions.csv") and "trials" not in name.split("/"):
                lists[name] = partial(self._of_predictions, name)
        for name, encoders in self._stores.items():
            if not self._has(name.rpartition("stores/")[0].rstrip("/"), "answers.json"):
                lists.setdefault(name, partial(_of_store, self._path(name), encoders))
        for name in folders:
            if self._has(name, "findings.csv") and self._has(name, "slides.csv"):
                lists.setdefault(name, partial(_of_check, self._path(name)))
        return lists

    def _bag_list(self, name: str, samples: Iterable[str]) -> BagList:
        """Read a result's bags. Without the file, a sample's id names its slides, and the nearest store has them."""
        if self._has(name, BAG_LIST):
            return read_bag_list(self._path(name))
        stores, bags = [self._path(store) for store in self._stores], {s: s.split(";") for s in samples}
        return BagList(bags=bags, store=stores, encoder="", model=[storage.join(self._path(name), "model")])

    def _of_predictions(self, name: str) -> CaseList:
        rows = _prediction_rows(self._path(name))
        listed = self._bag_list(name, rows.index)
        stores = [self.config.slides] if self.config.slides and self._given_encoders else listed.store
        store = next((url for url in stores if storage.list_files(storage.join(url, "ledger"))), "")
        encoders = [listed.encoder] if listed.encoder else list(Store(store).shards()) if store else []
        found = _of_store(store, encoders if store else [])
        bags = {sample: listed.bags.get(sample, [sample]) for sample in rows.index}
        is_cross_validated = self._has(name, "splits.csv")
        if not is_cross_validated and store.startswith(f"{self.url}/"):
            unanswered = found.table[found.table["status"] != "done"].drop(rows.index, errors="ignore")
            rows, bags = pd.concat([rows, unanswered[["status"]]]).fillna(""), found.bags | bags
        model = next((url for url in listed.model if storage.stat(storage.join(url, "model.json"))), "")
        if not store:
            remark = "The feature store was not found, so there are no maps. Give it with --slides."
        elif not model:
            remark = "The model was not found, so there are no maps. Run `pulmo predict` again with it."
        else:
            remark = ""
        maps = None if remark else MapSource(store, listed.encoder, model, listed.fold, is_cross_validated)
        paths = {slide: f"attention/{slide}.parquet" for bag in bags.values() for slide in bag}
        saved = {slide: storage.join(self._path(name), path) for slide, path in paths.items() if self._has(name, path)}
        return replace(found, table=rows, bags=bags, maps=maps, saved_maps=saved, remark="" if saved else remark)

    def cases(self, name: str) -> CaseList:
        if name not in self.lists:
            raise InputError(f"{self.url} has no list of cases named '{name}'.")
        if name not in self._read:
            found = self.lists[name]()
            shown = [column for column in _SHOWN if column in found.table and (found.table[column] != "").any()]
            self._read[name] = replace(found, table=found.table[shown])
        return self._read[name]

    def source(self, name: str, slide: str) -> Source:
        """Find a slide of a list. One that has changed since its features were made is refused."""
        known = self.cases(name).slides.get(slide, KnownSlide())
        if slide not in self._given and not known.path:
            raise SlideError("it is not known where its file is. Give the slides' folder with --slides")
        source = self._given.get(slide) or source_at(known.path)
        if source.files and known.size not in (None, source.size):
            raise SlideError(f"{source.url} has changed since its features were made. Run `pulmo extract` again")
        return replace(source, slide_id=slide, mpp=known.mpp or source.mpp, fallback_mpp=self.config.mpp)

    def report_of(self, name: str) -> str | None:
        """Return the path of a list's report, or else of the folder's."""
        return next((path for path in (f"{name}/{REPORT}".lstrip("/"), REPORT) if path in self._files), None)

    def report_file(self, path: str) -> File | None:
        """Find a report, or a picture that one links to. No other file is ever served."""
        folder = path.rpartition("/")[0]
        is_picture = base_name(folder) in ("heatmaps", "top_tiles") and path.endswith((".png", ".jpg"))
        is_linked = is_picture and self._has(folder.rpartition("/")[0], "predictions.csv")
        return self._files.get(path) if base_name(path) == REPORT or is_linked else None
