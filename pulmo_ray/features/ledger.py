"""What became of each slide, so that resuming costs a listing and one read.

The shards are the truth. A ledger that is behind them, or lost, is made good from their footers.
"""

from typing import Literal

from pulmo_ray.base import storage
from pulmo_ray.base.documents import read_document, write_document
from pulmo_ray.base.errors import InputError, SlideError
from pulmo_ray.base.records import Origin, Recipe, Record, ShardInfo
from pulmo_ray.features.shard import Shard, write_shard
from pulmo_ray.features.store import Store, read_infos

FORMAT = 1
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


def _url(store: Store, encoder: str) -> str:
    return storage.join(store.url, "ledger", f"{encoder}.json")


def read_ledger(store: Store, encoder: str) -> tuple[Recipe | None, dict[str, Entry]]:
    document = read_document(_url(store, encoder), FORMAT) or {}
    try:
        return Recipe(**document["recipe"]), {name: Entry(**entry) for name, entry in document["slides"].items()}
    except (ValueError, KeyError, TypeError):
        return None, {}


def failed_slides(store: Store, encoder: str) -> set[str]:
    return {name for name, entry in read_ledger(store, encoder)[1].items() if entry.status == "failed"}


class Ledger:
    """One encoder's part of a store, open for writing features of one recipe."""

    def __init__(self, store: Store, recipe: Recipe) -> None:
        self.store, self.recipe, self.encoder = store, recipe, recipe.encoder
        recorded, entries = read_ledger(store, self.encoder)
        # Under another recipe the entries say nothing; any shards will then be read, and refused.
        entries = entries if recorded == recipe else {}
        shards = store.shards(self.encoder).get(self.encoder, {})
        self.entries = {
            name: entry
            for name, entry in entries.items()
            if (entry.shard.bytes if entry.shard else None) == (shards[name].size if name in shards else None)
        }
        unrecorded = {name: file for name, file in shards.items() if name not in self.entries}
        for name, info in read_infos(unrecorded).items():
            if not isinstance(info, SlideError):
                remedy = "Use the same settings, or another --out."
                recipe.require_same(info.recipe, storage.parent(shards[name].url), remedy)
                self.entries[name] = Entry(status="done", shard=Published.of(info, shards[name].size))
        self._seen = dict(entries)

    def has_settled(self, slide_id: str, attempt: Attempt) -> bool:
        """Whether the slide is as it was when it ended done or empty. Failed ones are tried again."""
        entry = self.entries.get(slide_id)
        return entry is not None and entry.status != "failed" and entry.attempt.stamp == attempt.stamp

    def refuse_namesake(self, slide_id: str, attempt: Attempt, fingerprint: str | None = None) -> None:
        """Two hospitals may both have a slide 001. A moved or copied one has the size and content that it had."""
        entry = self.entries.get(slide_id)
        if entry is None or entry.shard is None or entry.status != "done" or entry.attempt.path in ("", attempt.path):
            return
        if fingerprint != entry.shard.origin.fingerprint if fingerprint else attempt.bytes != entry.attempt.bytes:
            raise InputError(
                f"The id '{slide_id}' collides: {self.store.url} has it from {entry.attempt.path}, and {attempt.path} "
                "is another file. Give it another id, use another --out, or to replace the features, delete "
                f"{self.store.shard_url(self.encoder, slide_id)}."
            )

    def publish(self, shard: Shard, attempt: Attempt) -> None:
        self.refuse_namesake(shard.info.slide_id, attempt, shard.info.fingerprint)
        size = write_shard(self.store.shard_url(self.encoder, shard.info.slide_id), shard)
        self.entries[shard.info.slide_id] = Entry(status="done", attempt=attempt, shard=Published.of(shard.info, size))

    def note(self, slide_id: str, entry: Entry) -> None:
        """Record an outcome that has no new shard: unchanged, empty or failed."""
        earlier = self.entries[slide_id].shard if slide_id in self.entries else None
        if earlier and entry.status == "empty":
            storage.delete(self.store.shard_url(self.encoder, slide_id))
            earlier = None
        self.entries[slide_id] = entry.model_copy(update={"shard": earlier})

    def save(self) -> None:
        """Write the ledger, keeping what another run has added to it meanwhile."""
        ours = dict(self.entries)
        recorded, theirs = read_ledger(self.store, self.encoder)
        news = {name: entry for name, entry in theirs.items() if self._seen.get(name) != entry}
        changed = {name: entry for name, entry in ours.items() if self._seen.get(name) != entry}
        merged = ours | (news if recorded == self.recipe else {}) | changed
        if merged != theirs or recorded != self.recipe:
            slides = {name: merged[name].model_dump() for name in sorted(merged)}
            write_document(_url(self.store, self.encoder), FORMAT, recipe=self.recipe.model_dump(), slides=slides)
        self._seen = ours
