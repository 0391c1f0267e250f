"""What became of each slide, so that resuming costs a listing and one read.

The shards are the truth. A ledger that is behind them, or lost, is made good from their footers.
"""

from dataclasses import replace
from typing import Literal

from pulmo_ray.base import storage
from pulmo_ray.base.documents import Format, write_document
from pulmo_ray.base.errors import InputError, SlideError
from pulmo_ray.base.records import TISSUE_METHOD, Origin, Recipe, Record, ShardInfo
from pulmo_ray.features.shard import Shard, write_shard
from pulmo_ray.features.store import Store, read_infos

# Version 2 adds `tissue_method` to each entry.
FORMAT = Format(2)
KEPT = "kept, as the new tissue finder gives nearly the same tiles"
REDONE = "extracted again, as the new tissue finder gives other tiles"
_UNCONFIRMED = "the ledger was damaged. Extract or import this slide again to confirm its features"
Status = Literal["done", "empty", "failed"]


class Published(Record):
    """The facts of a shard that is in the store."""

    bytes: int
    origin: Origin
    tiles: int
    dropped_tiles: int
    reader: str | None
    precision: str | None

    @classmethod
    def of(cls, info: ShardInfo, size: int) -> "Published":
        return cls(bytes=size, origin=info.origin, **info.model_dump(include=set(cls.model_fields)))


class Attempt(Record):
    """The input that was last tried: where it was, its size, and a `stamp` that changes when it does."""

    path: str = ""
    bytes: int = 0
    stamp: str = ""


class Entry(Record):
    """A failed slide may still have the shard of an earlier attempt: it is kept, but not trained on."""

    status: Status
    attempt: Attempt = Attempt()
    shard: Published | None = None
    reason: str = ""
    mpp: float | None = None
    reader: str | None = None
    # The version of the tissue finder by which the slide's tiles were last chosen, or found to be good.
    tissue_method: int = 1


def _url(store: Store, encoder: str) -> str:
    return storage.join(store.url, "ledger", f"{encoder}.json")


class DamagedLedger(InputError):
    """Which slides failed is no longer known, so their old shards cannot be told from good ones."""


def read_ledger(store: Store, encoder: str) -> tuple[Recipe | None, dict[str, Entry]]:
    """Return the recipe, and each slide's entry. A store without a ledger has neither."""
    url = _url(store, encoder)
    try:
        document = FORMAT.decode(storage.read(url), url)
        return Recipe(**document["recipe"]), {name: Entry(**entry) for name, entry in document["slides"].items()}
    except FileNotFoundError:
        return None, {}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedLedger(
            f"{url} is damaged, so it is not known which slides failed. Run `pulmo extract` or `pulmo import` on the "
            "same slides again, which mends it and keeps their features."
        ) from error


def read_sound_ledger(store: Store, encoder: str) -> tuple[Recipe | None, dict[str, Entry], bool]:
    """As `read_ledger`, for those who can mend it. The last value says whether it is sound."""
    try:
        return *read_ledger(store, encoder), True
    except DamagedLedger:
        return None, {}, False


def stored_recipe(store: Store, encoder: str) -> Recipe | None:
    """Find the recipe of an encoder's features, if the store has any."""
    recorded, entries, _ = read_sound_ledger(store, encoder)
    if not (shards := store.shards(encoder).get(encoder)) or any(entry.shard for entry in entries.values()):
        return recorded if shards else None
    [info] = read_infos(dict([next(iter(shards.items()))])).values()
    return None if isinstance(info, SlideError) else info.recipe


def failed_slides(store: Store, encoder: str) -> set[str]:
    return {name for name, entry in read_ledger(store, encoder)[1].items() if entry.status == "failed"}


class Ledger:
    """One encoder's part of a store, open for writing features of one recipe."""

    def __init__(self, store: Store, recipe: Recipe) -> None:
        self.store, self.recipe, self.encoder = store, recipe, recipe.encoder
        recorded, entries, is_sound = read_sound_ledger(store, self.encoder)
        # Under another recipe the entries say nothing; any shards will then be read, and refused.
        entries = entries if self._is_ours(recorded) else {}
        shards = store.shards(self.encoder).get(self.encoder, {})
        self.entries = {
            name: entry
            for name, entry in entries.items()
            if (entry.shard.bytes if entry.shard else None) == (shards[name].size if name in shards else None)
        }
        unrecorded = {name: file for name, file in shards.items() if name not in self.entries}
        for name, info in read_infos(unrecorded).items():
            if not isinstance(info, SlideError):
                other = "--encoder name" if recipe.imported_from else "--out"
                remedy = f"Use the same settings, or another {other}."
                recipe.require_same(info.recipe, storage.parent(shards[name].url), remedy)
                method = info.recipe.tissue.method if info.recipe.tissue else 1
                entry = (
                    Entry(status="done", tissue_method=method)
                    if is_sound
                    else Entry(status="failed", reason=_UNCONFIRMED)
                )
                self.entries[name] = entry.model_copy(
                    update={"shard": Published.of(info, shards[name].size), "attempt": Attempt(path=info.source)}
                )
        self._seen = dict(entries)

    def _is_ours(self, recorded: Recipe | None) -> bool:
        return recorded is not None and recorded.unversioned == self.recipe.unversioned

    def is_outdated(self, slide_id: str) -> bool:
        """Whether the slide's tiles were chosen by an earlier tissue finder."""
        is_extracted = not self.recipe.imported_from and slide_id in self.entries
        return is_extracted and self.entries[slide_id].tissue_method < TISSUE_METHOD

    def has_settled(self, slide_id: str, attempt: Attempt) -> bool:
        """Whether the slide is as it was when it ended done or empty. Failed ones are tried again."""
        entry = self.entries.get(slide_id)
        if entry is None or entry.status == "failed" or self.is_outdated(slide_id):
            return False
        return entry.attempt.stamp == attempt.stamp

    def refuse_namesake(self, slide_id: str, attempt: Attempt, fingerprint: str | None = None) -> None:
        """Refuse another file under an id that has a shard: two hospitals may both have a slide 001.

        A file is the same slide if it is at the same path, or has the same content. Without its `fingerprint`, only
        one of another size is refused.
        """
        entry = self.entries.get(slide_id)
        if entry is None or entry.shard is None or entry.attempt.path == attempt.path:
            return
        if entry.attempt.stamp and entry.status == "failed":  # A sound copy may take the place of a file that failed.
            return
        if fingerprint is None:
            is_another = entry.attempt.bytes not in (0, attempt.bytes)
        else:
            is_another = fingerprint != entry.shard.origin.fingerprint
        if is_another:
            raise InputError(
                f"The id '{slide_id}' collides: {self.store.url} has it from {entry.attempt.path or 'an earlier run'}, "
                f"and {attempt.path} is another file. Give it another id, use another --out, or to replace the "
                f"features, delete {self.store.shard_url(self.encoder, slide_id)}."
            )

    def publish(self, shard: Shard, attempt: Attempt, reason: str = "") -> None:
        self.refuse_namesake(shard.info.slide_id, attempt, shard.info.fingerprint)
        shard = replace(shard, info=shard.info.model_copy(update={"source": attempt.path}))
        size = write_shard(self.store.shard_url(self.encoder, shard.info.slide_id), shard)
        self.entries[shard.info.slide_id] = Entry(
            status="done",
            attempt=attempt,
            shard=Published.of(shard.info, size),
            reason=reason,
            tissue_method=TISSUE_METHOD,
        )

    def note(self, slide_id: str, entry: Entry, fingerprint: str | None = None) -> None:
        """Record an outcome that has no new shard: unchanged, empty or failed."""
        before = self.entries.get(slide_id) or Entry(status="failed")
        earlier = before.shard
        if entry.status == "empty" or fingerprint:
            self.refuse_namesake(slide_id, entry.attempt, fingerprint or "")
        elif earlier and entry.status == "failed" and before.attempt.path != entry.attempt.path:
            # This file is not known to be the shard's slide, so it must not gain the right to replace the shard.
            entry = entry.model_copy(update={"attempt": Attempt(path=before.attempt.path)})
        if earlier and entry.status == "empty":
            storage.delete(self.store.shard_url(self.encoder, slide_id))
            earlier = None
        method = before.tissue_method if entry.status == "failed" else TISSUE_METHOD
        self.entries[slide_id] = entry.model_copy(update={"shard": earlier, "tissue_method": method})

    def save(self) -> None:
        """Write the ledger, keeping what another run has added to it meanwhile."""
        ours = dict(self.entries)
        recorded, theirs, _ = read_sound_ledger(self.store, self.encoder)
        news = {name: entry for name, entry in theirs.items() if self._seen.get(name) != entry}
        changed = {name: entry for name, entry in ours.items() if self._seen.get(name) != entry}
        merged = ours | (news if self._is_ours(recorded) else {}) | changed
        if merged != theirs or recorded != self.recipe:
            slides = {name: merged[name].model_dump() for name in sorted(merged)}
            write_document(_url(self.store, self.encoder), FORMAT, recipe=self.recipe.model_dump(), slides=slides)
        self._seen = ours
