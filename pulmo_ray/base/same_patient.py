"""The one rule for whether two ids may be of the same patient.

A match is loose: `P007`, `p-7` and `7` may be one person, or three. So it only keeps rows together, on one side of
a split or in one draw of a resample. It never joins their bags.
"""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from pulmo_ray.base.names import slide_id_of
from pulmo_ray.base.spelling import fold_spelling

_PUBLIC_IDS = {
    "TCGA": re.compile(r"(?<![a-z])tcga[\W_]?([a-z0-9]{2})[\W_]?([a-z0-9]{4})"),
    "CPTAC": re.compile(r"(?<![a-z0-9])(c3[ln])[\W_]?(\d{5})(?!\d)"),
}
_WORDS_FOR_PATIENT = {"p", "pt", "pat", "patient", "pid", "id", "no", "nr", "case", "subject", "subj", "mrn"}
_TOKEN = re.compile(r"\d+|[^\W\d_]+")


class PatientKey(NamedTuple):
    """An id without its spelling.

    Attributes:
        name: Its words and numbers, without case, accents, punctuation or leading zeros.
        aliases: Other names that it may stand for: `P7` may be `7`, and `P7-2` may be `P7`.
        run_together: Its letters and digits alone, by which `12-345` may be `12345`.
        archive: The public archive whose id this is. Such an id means one person in every table.
    """

    name: str
    aliases: tuple[str, ...] = ()
    run_together: str = ""
    archive: str | None = None

    def names_and_mentions(self) -> tuple[list[str], list[str]]:
        """List the spellings by which an id can match another.

        Two ids match if a name of one is a name or a mention of the other. `1-11` and `11-1` do not.
        """
        names, mentions = [self.name], list(self.aliases)
        if self.run_together:
            (mentions if " " in self.name else names).append(f"={self.run_together}")
        return names, mentions

    @property
    def marks(self) -> list[str]:
        """What to remember of this id. Another id matches it if one of its `probes` is among these."""
        names, mentions = self.names_and_mentions()
        return [*names, *(f"~{mention}" for mention in mentions)]

    @property
    def probes(self) -> list[str]:
        names, mentions = self.names_and_mentions()
        return [*names, *mentions, *(f"~{name}" for name in names)]


def _name(text: str) -> str:
    tokens = [token.lstrip("0") or "0" for token in _TOKEN.findall(text)]
    words = 0
    while words < len(tokens) - 1 and tokens[words] in _WORDS_FOR_PATIENT:
        words += 1
    if words and tokens[words].isdigit():
        tokens[:words] = ["p"]
    # Only between two numbers does a separator change the meaning.
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(tokens))


@lru_cache(maxsize=2**20)
def patient_key(patient_id: str) -> PatientKey:
    text = slide_id_of(patient_id.replace("/", " ").replace("\\", " ")).removesuffix(".zip")
    if not text.isascii():
        letters = unicodedata.normalize("NFKD", text)
        text = "".join(str(unicodedata.digit(c, c)) for c in letters if not unicodedata.combining(c))
    text = fold_spelling(text)
    for archive, pattern in _PUBLIC_IDS.items():
        if match := pattern.search(text):
            return PatientKey(f"{archive}:{match[1]}{match[2]}", archive=archive)
    name = _name(text) or patient_id
    aliases = [_name(text[: cut.start()]) for cut in re.finditer(r"[\W_]+|(?<=\d)[a-z]$", text)]
    if re.match(r"p\d", name):
        aliases = [alias for alias in aliases if alias[1:2].isdigit()] + [name[1:]]
    return PatientKey(name, tuple(sorted(set(aliases) - {name, ""})), re.sub(r"[\W_]", "", text))


def patient_groups(ids: Iterable[str]) -> np.ndarray:
    """Number the ids from 0 in order of appearance, with one number for those that may be of one patient."""
    rows, distinct = pd.factorize(np.array(list(ids), object))
    parents = list(range(len(distinct)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    keys = [patient_key(patient_id).names_and_mentions() for patient_id in distinct]
    owners = {name: index for index, (names, _) in enumerate(keys) for name in names}
    for index, (names, mentions) in enumerate(keys):
        for name in names + mentions:
            if name in owners:
                parents[root(owners[name])] = root(index)
    return pd.factorize(np.array([root(index) for index in range(len(distinct))], int))[0][rows]


def describe_groups(ids: Iterable[str]) -> list[str]:
    """List each group of ids that may be one patient, as `P007 and P7`."""
    distinct = pd.Series(sorted(set(ids)), dtype=object)
    groups = pd.Series(patient_groups(distinct))
    shared = groups.duplicated(keep=False)
    return [" and ".join(members) for _, members in distinct[shared].groupby(groups[shared])]
