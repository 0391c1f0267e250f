"""The words by which one of two classes is known to be the positive one."""

import re

from pulmo_ray.base.spelling import fold_spelling

_NEGATION = re.compile(
    r"^(no|non|not|without)\b|^non\w|^un(?=methyl|mutat|amplif|affect|involv)|free$|[-−]$|\bneg|-ve$"
)
_NEGATIVE = re.compile(
    r"^(0|n|f|false)$|\b(wt|wild ?type|wild|low|lo|l|normal|benign|control|healthy|absent|intact|retained|proficient"
    r"|mss|pmmr|good|alive|living|early|negative|p?[nm]0)\b|[a-z]wt$"
)
_POSITIVE = re.compile(
    r"^(1|y|t|true)$|\b(yes|high|hi|h|present|case|abnormal|msi|dmmr|deficient|lost|loss|poor|dead|died|deceased|late"
    r"|advanced|responder|event|detected)\b|\+|\b(pos|mut|tumou?r|cancer|malignan|metasta|amplif|alter|rearrang|fusion"
    r"|recur|relaps|progress|methylat|invasi|disease)|mut$"
)


def leaning(name: str) -> int:
    """Score a class's name: above 0 for `mutant` or `high`, below 0 for `WT` or `no tumour`, and 0 if unknown."""
    words = re.sub(r"_|(?<=\w)-(?!ve$)(?=\w)", " ", fold_spelling(name))
    if _NEGATION.search(words):
        return -2
    if _NEGATIVE.search(words):
        return -1
    return 1 if _POSITIVE.search(words) else 0
