"""The TRIPOD+AI checklist (Collins et al., BMJ 2024;385:e078378), filled in as far as a run can.

The topics are short reminders in our own words, and do not replace the published items.
"""

import pandas as pd

from pulmo_ray.report.page import Section

_TOPICS = """
1 Title; 2 Abstract; 3a Context; 3b Intended use; 3c Known inequalities; 4 Aims; 5a Sources of data; 5b Dates;
6a Setting and centres; 6b Eligibility; 6c Treatments; 7 Preparing and checking the data; 8a Outcome;
8b Who assessed the outcome; 8c Their blinding; 9a Choice of predictors; 9b Their definition; 9c Who assessed them;
10 Why this many patients; 11 Missing data; 12a Partitions; 12b Handling of predictors;
12c Model, tuning and internal validation; 12d Handling of clusters; 12e Measures of performance; 12f Updating;
12g How predictions are made; 13 Class imbalance; 14 Fairness; 15 Output and thresholds;
16 Training against evaluation data; 17 Ethics; 18a Funding; 18b Conflicts of interest; 18c Protocol; 18d Registration;
18e Sharing data; 18f Sharing code; 19 Involvement of patients; 20a Flow of participants; 20b Their characteristics;
20c Comparison with the development data; 21 Patients and events in each analysis; 22 The model itself;
23a Performance; 23b Variation among clusters; 24 Results of updating; 25 Interpretation; 26 Limitations;
27a Poor input in use; 27b The user's role; 27c Next steps
"""
# A run knows only some of what these items ask.
_IN_PART = {"6a", "6b", "8a", "9a", "9b", "10", "16", "18f", "20b", "20c", "26", "27a"}
_AUTHORS = "For the authors"


def checklist(answers: dict[str, str]) -> pd.DataFrame:
    """Tabulate every item, with its answer from `answers` or a mark for the authors."""
    rows = []
    for item, _, topic in (text.strip().partition(" ") for text in _TOPICS.split(";")):
        status = (
            _AUTHORS
            if not answers.get(item)
            else "In part; the authors complete it"
            if item in _IN_PART
            else "Filled in"
        )
        rows.append((item, topic, status, answers.get(item, "")))
    return pd.DataFrame(rows, columns=["item", "topic", "status", "answer"])


def tripod_section(table: pd.DataFrame) -> Section:
    is_open = table["status"] == _AUTHORS
    left = "; ".join(table.loc[is_open, "item"] + " " + table.loc[is_open, "topic"].str.lower())
    text = f"These are the items that the run can answer; tripod.csv has them all.\nFor the authors: {left}."
    return Section("TRIPOD+AI checklist", text, table[~is_open])
