"""The state of a reader study: who has answered what, and who may read now.

Each answer is a file of its own, which is written once. reads.csv is made from those files.
"""

import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import pandas as pd
from pydantic import AwareDatetime, Field

from pulmo_ray.base import storage
from pulmo_ray.base.documents import Format, key_for, read_document, write_document
from pulmo_ray.base.errors import InputError, PulmoError
from pulmo_ray.base.log import log
from pulmo_ray.base.manifest import Output
from pulmo_ray.base.records import Record
from pulmo_ray.base.spelling import fold_spelling
from pulmo_ray.config.viewer import ServeConfig
from pulmo_ray.viewer.server import token_for
from pulmo_ray.viewer.trial_cases import Case

READS, SECRET, ANSWERS = "reads.csv", "secret.json", "answers"
FORMAT = Format(1, checksum_since=1)


class Verdict(Record):
    """What a reader says of a case. It has no diagnosis if the slides could not be shown."""

    diagnosis: str | None
    confidence: int | None = Field(ge=1, le=10)
    seconds: float | None = Field(gt=0, lt=7 * 86_400)


class Answer(Verdict):
    reader: str
    period: int
    condition: str
    task: str
    case: str
    ai_prediction: str
    answered: AwareDatetime


@dataclass(frozen=True)
class Reading:
    """One row of the schedule. `blinded` is the case's id for this reader and period alone."""

    reader: str
    period: int
    condition: str
    task: str
    case: str
    experience: str
    blinded: str

    @property
    def key(self) -> tuple[str, int, str, str]:
        return self.reader, self.period, self.task, self.case


def _secret(output: Output) -> str:
    if not storage.stat(url := output.path(SECRET)):
        storage.write(url, FORMAT.encode({"secret": secrets.token_hex()}), mode=0o600)
    if (document := read_document(url, FORMAT)) is None:
        raise InputError(f"{url} is damaged. Delete it, and send the readers their new links. The answers are kept.")
    return document["secret"]


class Trial:
    def __init__(
        self, config: ServeConfig, schedule: pd.DataFrame, cases: dict[tuple[str, str], Case], output: Output
    ) -> None:
        self.period, self._washout = config.period, timedelta(config.washout_days)
        self._cases, self._output, self._secret = cases, output, _secret(output)
        self._turn = threading.Lock()
        self.readers: list[str] = list(schedule["reader"].unique())
        self._readings: dict[tuple[str, int], list[Reading]] = {
            (r, period): [] for r in self.readers for period in (1, 2)
        }
        for row in schedule.to_dict("records"):
            facts = row["reader"], row["period"], row["condition"], row["task"], row["case"]
            blinded = token_for(self._secret, "case", *facts)[:8].upper()
            self._readings[facts[:2]].append(Reading(*facts, row.get("experience", ""), blinded))
        self._answers = self._stored_answers()
        self._write_reads()

    def token(self, reader: str | None) -> str:
        """Give a reader's token, or for None the organiser's."""
        return token_for(self._secret, "link", reader)

    def case(self, reading: Reading) -> Case:
        return self._cases[reading.task, reading.case]

    def _stored_answers(self) -> dict[tuple[str, int, str, str], Answer]:
        """Read the answers so far. Each must fit the schedule and the model's calls as they are now."""
        scheduled = {reading.key: reading for own in self._readings.values() for reading in own}
        urls, answers = [file.url for file in storage.list_files(self._output.path(ANSWERS))], {}
        with ThreadPoolExecutor(16) as pool:
            documents = list(pool.map(lambda url: read_document(url, FORMAT), urls))
        for url, document in zip(urls, documents, strict=True):
            if document is None:
                raise InputError(
                    f"{url} is damaged or was edited. Restore it, or delete it to have that case read again."
                )
            answer = Answer(**document)
            reading = scheduled.get((answer.reader, answer.period, answer.task, answer.case))
            if reading is None or reading.condition != answer.condition:
                raise InputError(
                    f"{self._output.url} holds answers to another schedule, such as {answer.reader}'s for the case "
                    f"{answer.case}. Give that schedule, or use another --out."
                )
            if fold_spelling(call := self.case(reading).call) != fold_spelling(answer.ai_prediction):
                raise InputError(
                    f"The model now calls the case {answer.case} {call}, and it was {answer.ai_prediction} when "
                    f"{answer.reader} read it. Give the predictions with which the study began."
                )
            answers[reading.key] = answer
        return answers

    def answers(self, reader: str, period: int) -> list[Answer]:
        return [self._answers[r.key] for r in self._readings[reader, period] if r.key in self._answers]

    def total(self, reader: str, period: int) -> int:
        return len(self._readings[reader, period])

    def why_closed(self, reader: str) -> str:
        """Say why this period is not yet open to a reader, or nothing if it is."""
        if self.period == 1 or not self.total(reader, 1):
            return ""
        if len(earlier := self.answers(reader, 1)) < self.total(reader, 1):
            return "Period 1 must be finished first."
        opens = max(answer.answered for answer in earlier) + self._washout
        return f"The washout lasts until {opens:%-d %B %Y, %H:%M} UTC." if datetime.now(UTC) < opens else ""

    def current(self, reader: str) -> Reading | None:
        """Return the only case that a reader may see now."""
        left = (reading for reading in self._readings[reader, self.period] if reading.key not in self._answers)
        return None if self.why_closed(reader) else next(left, None)

    def record(self, reader: str, blinded: str, verdict: Verdict) -> None:
        """Store an answer. The same one may be sent again, as a page does when it hears no reply."""
        with self._turn:
            reading = next((r for r in self._readings[reader, self.period] if r.blinded == blinded), None)
            if reading and (earlier := self._answers.get(reading.key)):
                if (earlier.diagnosis, earlier.confidence) != (verdict.diagnosis, verdict.confidence):
                    raise InputError("This case has been answered, and an answer cannot be changed.")
                return
            if reading is None or reading != self.current(reader):
                raise InputError("This case is not open.")
            scheduled = {name: getattr(reading, name) for name in ("reader", "period", "condition", "task", "case")}
            answer = Answer(
                **dict(verdict), **scheduled, ai_prediction=self.case(reading).call, answered=datetime.now(UTC)
            )
            url = self._output.path(ANSWERS, f"{key_for(reading=reading.key)[:24]}.json")
            write_document(url, FORMAT, **answer.model_dump(mode="json"))
            storage.flush_folder(storage.parent(url))
            self._answers[reading.key] = answer
            try:
                self._write_reads()
            except PulmoError as error:
                log.warning(f"The answer is stored, but {READS} is behind until the next one: {error}")

    def reads(self) -> pd.DataFrame:
        """Make the table that `readers analyse` takes."""
        rows: list[dict[str, Any]] = []
        for reading in (reading for own in self._readings.values() for reading in own):
            if answer := self._answers.get(reading.key):
                case = self.case(reading)
                known = {"experience": reading.experience, "truth": case.truth, "ai_probability": case.probability}
                rows.append(vars(answer) | known | {"answered": answer.answered.isoformat(timespec="seconds")})
        columns = ["reader", "experience", "period", "condition", "task", "case", "diagnosis", "truth", "confidence"]
        table = pd.DataFrame(rows, columns=[*columns, "seconds", "ai_prediction", "ai_probability", "answered"])
        unused = [name for name in ("experience", "task") if (table[name] == "").all()]
        return table.astype({"confidence": "Int64"}).drop(columns=unused)

    def _write_reads(self) -> None:
        self._output.write_csv(READS, self.reads())
