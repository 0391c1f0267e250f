"""What a reviewer leaves behind: notes on cases, and corrected tissue masks."""

import base64
import io
import threading
from datetime import UTC, datetime

import pandas as pd
from PIL import Image

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.tables import as_csv, read_table

_COLUMNS = ["saved", "list", "case", "note"]


class Notes:
    """A CSV file with one row for each case. It is read before each change, so that edits made elsewhere stay."""

    def __init__(self, url: str) -> None:
        self.url, self._turn = url, threading.Lock()

    def _rows(self) -> pd.DataFrame:
        if len(storage.read_if_there(self.url).splitlines()) < 2:
            return pd.DataFrame(columns=_COLUMNS, dtype=str)
        table = read_table(self.url, _COLUMNS)
        names = {table.require(name, remedy="Give another file with --notes."): name for name in _COLUMNS}
        return table.cells.rename(columns=names).reset_index(drop=True)

    def of(self, name: str) -> dict[str, str]:
        """Return the notes on one list's cases."""
        rows = self._rows()
        return dict(rows.loc[rows["list"] == name, ["case", "note"]].to_numpy().tolist())

    def save(self, name: str, case: str, note: str) -> None:
        with self._turn:
            rows = self._rows()
            earlier = rows.index[(rows["list"] == name) & (rows["case"] == case)]
            saved = datetime.now(UTC).isoformat(timespec="seconds")
            text = "\n".join(note.replace("\0", "").strip().splitlines())
            rows.loc[earlier[-1] if len(earlier) else len(rows), _COLUMNS] = [saved, name, case, text]
            try:
                storage.write(self.url, as_csv(rows))
            except InputError as error:
                raise InputError(f"{error} Or give another file with --notes.") from error


def save_mask(url: str, drawing: str) -> None:
    """Save a drawing, a PNG in base64 that is opaque on tissue, as a mask that is white there."""
    try:
        with Image.open(io.BytesIO(base64.b64decode(drawing)), formats=["PNG"]) as image:
            mask = image.convert("RGBA").getchannel("A").point(lambda opacity: 255 * (opacity > 127))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"The drawing cannot be read: {error}") from error
    mask.save(buffer := io.BytesIO(), "PNG")
    try:
        storage.write(url, buffer.getvalue())
    except InputError as error:
        raise InputError(f"{error} Or give a folder with --masks, both here and to `extract`.") from error
