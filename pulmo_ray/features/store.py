"""The layout of a feature store, and reading what it holds."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, SlideError, suggest
from pulmo_ray.base.records import ShardInfo
from pulmo_ray.base.storage import File
from pulmo_ray.features.shard import SUFFIX, read_info


@dataclass(frozen=True)
class Store:
    url: str

    def shard_url(self, encoder: str, slide_id: str) -> str:
        return storage.join(self.url, "features", encoder, slide_id + SUFFIX)

    def shards(self, encoder: str | None = None) -> dict[str, dict[str, File]]:
        """List the shards by encoder and slide id, from one listing."""
        root = storage.join(self.url, "features")
        found: dict[str, dict[str, File]] = {}
        for file in storage.list_files(storage.join(root, encoder) if encoder else root):
            folder, _, name = file.url.removeprefix(f"{root}/").rpartition("/")
            if folder and name.endswith(SUFFIX):
                found.setdefault(folder, {})[name.removesuffix(SUFFIX)] = file
        return found

    def select(self, encoder: str | None) -> dict[str, dict[str, File]]:
        """The shards of the encoder that the user named, or of all; there must be some."""
        found = self.shards()
        if not found:
            raise InputError(f"{self.url} is not a feature store: it has no features. Run `pulmo extract` first.")
        if encoder is not None and encoder not in found:
            raise InputError(f"{self.url} has no features of the encoder '{encoder}'. {suggest(encoder, found)}")
        return {encoder: found[encoder]} if encoder else found


def read_infos(files: dict[str, File]) -> dict[str, ShardInfo | SlideError]:
    """Each shard's metadata, or what is wrong with it."""

    def attempt(file: File) -> ShardInfo | SlideError:
        try:
            return read_info(file.url)
        except SlideError as error:
            return error

    with ThreadPoolExecutor(16) as pool:
        return dict(zip(files, pool.map(attempt, files.values()), strict=True))
