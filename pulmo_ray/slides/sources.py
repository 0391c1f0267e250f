"""Turn SLIDES (a file, a folder or a manifest) into a list of slides, by listing alone."""

import math
import os
import re
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pulmo_ray.base import storage
from pulmo_ray.base.allocation import usable_cpus
from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.format_1_keys import format_1_key
from pulmo_ray.base.names import (
    PATH_COLUMNS,
    PICTURE_SUFFIXES,
    SLIDE_SUFFIXES,
    base_name,
    is_file_name,
    require_utf8,
    slide_id_of,
)
from pulmo_ray.base.spelling import is_missing
from pulmo_ray.base.storage import File
from pulmo_ray.base.tables import TABLE_SUFFIXES, read_table
from pulmo_ray.config.slides import SlideOptions

MAX_SLIDES = 1_000_000
# The most readers that any one file has.
MAX_READERS = 3
_MAX_INDEX_BYTES = 2**20
_FEW_SLIDES, _FEW_BYTES, _BYTES_ON_ONE_CORE = 32, 12e6, 400e6
# A mask that was corrected in the viewer lies beside its slide, under the slide's whole name and this ending.
CORRECTED_MASK = ".mask.png"


@dataclass(frozen=True)
class Source:
    """One slide as found at `url`. The first of `files` is the one to open; the others are its companions.

    `skip_readers` counts the readers that have crashed on it.
    """

    slide_id: str
    url: str
    files: tuple[File, ...]
    mpp: float | None = None
    fallback_mpp: float | None = None
    mask: File | None = None
    mask_origin: str = "auto"
    skip_readers: int = field(default=0, compare=False)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def is_corrected(self) -> bool:
        return self.mask is not None and self.mask.url == self.url + CORRECTED_MASK

    def with_next_reader(self) -> "Source":
        return replace(self, skip_readers=self.skip_readers + 1)

    @property
    def stamp(self) -> str:
        """A hash that changes if the slide's features might have to, and costs no read."""
        versions = [(file.url, file.size, file.version) for file in (*self.files, self.mask) if file]
        origin = [self.mask_origin] if self.mask and self.mask_origin != "auto" else []
        return format_1_key(versions, self.mpp, self.fallback_mpp, *origin)[:24]


class NoSlides(InputError):
    """A folder holds no slides yet. In a bucket, an empty folder and a missing one are the same."""


def list_slides(options: SlideOptions) -> tuple[list[Source], list[str]]:
    """The slides, whatever their ids, and notes on files that were passed over."""
    url = options.slides
    notes: list[str] = []
    file = storage.stat(url)
    if file and url.lower().endswith(TABLE_SUFFIXES):
        sources = _from_manifest(url)
    elif file:
        sources = [replace(source_at(url), mpp=options.mpp)]
    else:
        sources, notes = _from_folder(url, take_pictures=options.mpp is not None, masks=options.masks)
    if len(sources) > MAX_SLIDES:
        raise InputError(f"{url} has {len(sources):,} slides; the limit is {MAX_SLIDES:,} a run. Divide them.")
    require_utf8(file.url for source in sources for file in source.files)
    masks = _masks(options.masks, sources) if options.masks else {}
    if corrected := [source.slide_id for source in sources if source.is_corrected]:
        notes.append(f"Used the corrected masks that lie beside {format_list(corrected)}.")
    shared: dict[str, Any] = {"fallback_mpp": options.mpp, "mask_origin": options.mask_origin}
    return [replace(source, mask=source.mask or masks.get(source.slide_id), **shared) for source in sources], notes


def find_slides(options: SlideOptions) -> tuple[list[Source], list[str]]:
    sources, notes = list_slides(options)
    for source in sources:
        require_usable_id(source)
    return sources, notes


def are_few(sources: list[Source]) -> bool:
    """Whether starting Ray for these slides would take longer than it saves. The more cores, the sooner it pays."""
    most_bytes = max(_FEW_BYTES, _BYTES_ON_ONE_CORE / usable_cpus() ** 2)
    return len(sources) <= _FEW_SLIDES and sum(source.size for source in sources) <= most_bytes


def with_masks(sources: list[Source], masks: dict[str, File]) -> list[Source]:
    """Give slides these masks, by id, in place of any but a corrected one."""
    return [s if s.is_corrected else replace(s, mask=masks.get(s.slide_id, s.mask)) for s in sources]


def require_usable_id(source: Source) -> None:
    if not is_file_name(source.slide_id):
        raise InputError(f"{source.url}: the id '{source.slide_id}' cannot name a file. Choose another slide_id.")


def source_at(path: str) -> Source:
    """The slide in a file or a DICOM folder. It has no files if there is none."""
    if file := storage.stat(path):
        source = _from_file(file)
    elif series := _dicom_files(storage.list_files(path)):
        source = _from_dicom_folder(path, series)
    else:
        return Source(slide_id_of(path), path, ())
    return replace(source, mask=storage.stat(path + CORRECTED_MASK))


def collisions(sources: list[Source]) -> list[list[Source]]:
    """Groups of slides with one id. Case does not count, since on many disks it does not."""
    groups = defaultdict(list)
    for source in sources:
        groups[source.slide_id.casefold()].append(source)
    return [group for group in groups.values() if len(group) > 1]


def describe_collision(group: list[Source]) -> str:
    paths = format_list(source.url for source in group)
    return f"the id '{group[0].slide_id}' collides: {paths}. Rename one, or give each a slide_id in a manifest"


def require_distinct(sources: list[Source], where: str) -> None:
    if groups := collisions(sources):
        raise InputError(f"In {where}, {describe_collision(groups[0])}.")


def _extension(file: File) -> str:
    """The file's extension in lower case, or nothing. The last number of a DICOM UID is none."""
    extension = os.path.splitext(file.url)[1].lower()
    return "" if extension[1:].isdigit() else extension


def _is_dicom(file: File) -> bool:
    """Tell whether a file is DICOM.

    Archives often export DICOM files without an extension. Those are known by their content.
    """
    if _extension(file) or base_name(file.url) == "DICOMDIR":
        return _extension(file) in (".dcm", ".dicom")
    return file.size >= 132 and storage.read_range(file.url, 128, 132) == b"DICM"


def _dicom_files(files: list[File]) -> list[File]:
    candidates = [file for file in files if _extension(file) in ("", ".dcm", ".dicom")]
    with ThreadPoolExecutor(32) as pool:
        return [file for file, is_dicom in zip(candidates, pool.map(_is_dicom, candidates), strict=True) if is_dicom]


def _named_in_index(file: File) -> list[File]:
    """A Hamamatsu VMS or VMU file is a list of the files beside it that hold the pixels."""
    text = storage.read(file.url).decode("utf-8", "replace") if file.size <= _MAX_INDEX_BYTES else ""
    names = re.findall(r"^(?:ImageFile|MapFile|OptimisationFile|MacroImage)[^=\n]*=\s*(.*?)\s*$", text, re.MULTILINE)
    beside = (storage.stat(storage.join(storage.parent(file.url), name)) for name in names if is_file_name(name))
    return list(dict.fromkeys(filter(None, beside)))


def _from_file(file: File) -> Source:
    companions = []
    if _extension(file) == ".mrxs":
        companions = storage.list_files(file.url[: -len(".mrxs")])
    elif _extension(file) in (".vms", ".vmu"):
        companions = _named_in_index(file)
    elif _is_dicom(file):
        folder = storage.parent(file.url)
        beside = [other for other in storage.list_files(folder) if storage.parent(other.url) == folder]
        companions = [other for other in _dicom_files(beside) if other.url != file.url]
    return Source(slide_id_of(file.url), file.url, (file, *companions))


def _from_dicom_folder(folder: str, files: list[File]) -> Source:
    return Source(base_name(folder), folder, tuple(sorted(files, key=lambda file: -file.size)))


def _from_folder(folder: str, take_pictures: bool, masks: str | None) -> tuple[list[Source], list[str]]:
    files = storage.list_files(folder)
    if not files and not os.path.isdir(folder):
        raise (NoSlides if storage.is_remote(folder) else InputError)(
            f"{folder}: no such file or folder. Check the path."
        )
    files = [file for file in files if masks in (None, folder) or not file.url.startswith(f"{masks}/")]
    corrected = {file.url.removesuffix(CORRECTED_MASK): file for file in files if file.url.endswith(CORRECTED_MASK)}
    files = [file for file in files if not file.url.endswith(CORRECTED_MASK)]
    mirax = {file.url[: -len(".mrxs")] for file in files if file.url.lower().endswith(".mrxs")}
    files = [file for file in files if storage.parent(file.url) not in mirax]
    series = defaultdict(list)
    for file in _dicom_files(files):
        series[storage.parent(file.url)].append(file)
    sources = [_from_dicom_folder(*item) for item in series.items()]
    sources += [_from_file(f) for f in files if _extension(f) in SLIDE_SUFFIXES and _extension(f) != ".dcm"]
    used = {file for source in sources for file in source.files}
    pictures = [_from_file(file) for file in files if file not in used and _extension(file) in PICTURE_SUFFIXES]
    # Pictures beside scans are mostly thumbnails and labels, which carry the scan's name.
    scans = {source.slide_id for source in sources}
    taken = [p for p in pictures if not scans or (take_pictures and not _named_after(p.slide_id, scans))]
    if not sources and not taken:
        raise NoSlides(f"{folder} holds no slides. Known extensions: {' '.join(SLIDE_SUFFIXES + PICTURE_SUFFIXES)}")
    notes = []
    if passed := len(pictures) - len(taken):
        notes.append(
            f"Passed over {pluralize(passed, 'PNG or JPEG file')} beside the slides; list them in a manifest to use "
            "them."
        )
    others = Counter(
        _extension(f) or "no extension" for f in files if f not in used and _extension(f) not in PICTURE_SUFFIXES
    )
    if others:
        counts = format_list((f"{extension} ({count:,})" for extension, count in others.most_common()), 20)
        notes.append(f"Passed over {pluralize(others.total(), 'file')} of no known slide format: {counts}.")
    if folder in series and (mask := storage.stat(folder + CORRECTED_MASK)):
        corrected[folder] = mask
    found = [replace(source, mask=corrected.get(source.url)) for source in sources + taken]
    return sorted(found, key=lambda source: source.url), notes


def _named_after(name: str, scans: set[str]) -> bool:
    stem, word = name[: max(map(name.rfind, "._- "))], name.lower()
    return name in scans or (stem in scans and any(k in word for k in ("label", "macro", "thumb", "mask", "preview")))


def _from_manifest(url: str) -> list[Source]:
    table = read_table(url, [*PATH_COLUMNS, "slide_id", "mpp", "mask"])

    locate = partial(storage.beside, url)
    path_column = table.require(*PATH_COLUMNS)
    with ThreadPoolExecutor(32) as pool:
        sources = list(pool.map(source_at, map(locate, table.texts(path_column))))
    if not any(source.files for source in sources):
        raise InputError(f"{url}: none of its paths exists, such as {sources[0].url}. They are relative to the table.")
    if column := table.find("slide_id", "sample_id"):
        sources = [replace(s, slide_id=n or s.slide_id) for s, n in zip(sources, table.cells[column], strict=True)]
    if column := table.find("mpp", "spacing_at_level_0"):
        scales = table.numbers(column, optional=True)
        table.refuse(scales <= 0, column, "µm per pixel must be above 0")
        sources = [replace(s, mpp=None if math.isnan(m) else float(m)) for s, m in zip(sources, scales, strict=True)]
    if column := table.find("mask", "mask_path"):
        given = ~is_missing(table.cells[column])
        masks = [storage.stat(locate(p)) if has else None for p, has in zip(table.cells[column], given, strict=True)]
        table.refuse(given.to_numpy() & [mask is None for mask in masks], column, "no such file")
        sources = [replace(source, mask=source.mask or mask) for source, mask in zip(sources, masks, strict=True)]
    return sources


def _masks(folder: str, sources: list[Source]) -> dict[str, File]:
    ids, masks = {source.slide_id for source in sources}, {}
    for file in storage.list_files(folder):
        stem, _, suffix = base_name(file.url).rpartition(".")
        if suffix.lower() in ("png", "geojson") and stem in ids:
            if stem in masks:
                raise InputError(f"{folder} has two masks for the slide {stem}. Keep one.")
            masks[stem] = file
    if not masks:
        raise InputError(f"{folder} has no mask named after a slide, such as {sources[0].slide_id}.png or .geojson.")
    return masks
