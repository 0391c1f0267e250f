"""Keep one verb's results out of a folder that holds another's under the same names."""

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError

_KINDS = {"splits.csv": "a run", "findings.csv": "a check", "ledger": "a feature store", "config.json": "an encoder"}


def require_own_folder(out: str) -> None:
    for name, kind in _KINDS.items():
        if storage.stat(url := storage.join(out, name)) or storage.list_files(url):
            raise InputError(f"{out} holds {kind}, some of whose files would be lost. Use another --out.")
