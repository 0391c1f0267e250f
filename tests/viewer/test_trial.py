"""`pulmo readers serve`, with readers in Chromium and simulated ones."""

import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pulmo_ray
from pulmo_ray.base.documents import read_document, write_document
from pulmo_ray.viewer.trial import FORMAT
from tests import s3
from tests.browsing import chromium_page, fetch, photograph, served, shown
from tests.support import make_slide, read_csv

CLASSES, CASES = ["<i>adeno</i>", "benign", "squamous"], [f"secret{number}" for number in range(6)]
READERS = [f"R{number}" for number in range(8)]
COMMAND = "readers serve schedule --slides slides --cases cases.csv --predictions predictions.csv --out out --period"


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    """Eight readers and six cases of two slides. The model calls the class after the true one, every other time."""
    monkeypatch.chdir(tmp_path)
    data = make_slide(tmp_path / "slides/secret0-a.svs").read_bytes()
    rows = [(case, f"{case}-{part}", CLASSES[n % 3]) for n, case in enumerate(CASES) for part in "ab"]
    for _, slide, _ in rows:
        Path(f"slides/{slide}.svs").write_bytes(data)
    pd.DataFrame(rows, columns=["case", "slide_id", "truth"]).to_csv("cases.csv", index=False)
    chances = 0.1 + 0.7 * np.eye(3)[[(n + n % 2) % 3 for n in range(6)]]
    pd.DataFrame(chances, pd.Index(CASES, name="sample_id"), [f"prob_{c}" for c in CLASSES]).to_csv("predictions.csv")
    pd.DataFrame({"reader": READERS, "experience": ["junior", "senior"] * 4}).to_csv("readers.csv", index=False)
    return pulmo_ray.readers_assign("readers.csv", cases="cases.csv", out="schedule").table


def serve(period, *more, port=0):
    return served(*COMMAND.split(), period, *more, links=9, port=port)


def call_of(case):
    return CLASSES[(CASES.index(case) + CASES.index(case) % 2) % 3]


def test_a_reader_in_a_browser(study):
    first = study[study["period"] == 1].groupby("condition")["reader"].first()
    with serve(1) as process, chromium_page() as page:
        links = dict(zip(READERS, process.links[1:], strict=True))
        page.goto(links[first["unassisted"]])
        page.click("#resume")
        shown(page)
        assert not page.is_visible("#suggestion") and "secret" not in page.content()

        page.goto(links[first["assisted"]])
        page.wait_for_selector("#resume")
        photograph(page, "start")
        started = time.monotonic()
        page.click("#resume")
        shown(page)
        case = study[study["reader"] == first["assisted"]]["case"].iloc[0]
        assert page.inner_text("#suggestion").endswith(call_of(case))
        page.click("text=Slide 2 of 2")
        page.get_by_label(CLASSES[0]).check()
        photograph(page, "read")
        page.wait_for_timeout(1000)
        page.click("#pause")
        page.wait_for_timeout(2000)
        assert page.is_visible("#notice") and not page.is_visible("#form")
        page.reload()
        page.click("#resume")
        shown(page)
        page.get_by_label(CLASSES[0]).check()
        page.get_by_label("7").check()
        page.keyboard.press("ArrowRight")
        page.click("#submit")
        page.wait_for_selector("#who:has-text('1 of 6')")
        [read] = read_csv("out/reads.csv").to_dict("records")
        assert (read["case"], read["diagnosis"], read["confidence"]) == (case, CLASSES[0], 7)
        assert 1 <= read["seconds"] <= time.monotonic() - started - 2

        page.goto(process.links[0])
        page.wait_for_selector(f"tr:has-text('{first['assisted']}'):has-text('1 of 6')")
        photograph(page, "progress")


def read_all(link, seed, heard, answered):
    """Answer every case, as the page does: the same request is sent until there is a reply."""

    def persist(*arguments):
        while True:
            try:
                return fetch(link, *arguments)
            except (OSError, http.client.HTTPException):
                time.sleep(0.1)

    rng, given = np.random.default_rng(seed), []
    while case := (state := persist("current")[1]).get("case"):
        heard.append(state)
        assert persist(f"cases/{case['id']}/1/8/0/0.jpg")[0] == 200
        verdict = {"diagnosis": str(rng.choice(CLASSES)), "confidence": int(rng.integers(1, 11))}
        for _ in range(2):
            assert persist(f"cases/{case['id']}", verdict | {"seconds": rng.uniform(5, 90)}) == (200, {})
        given.append(list(verdict.values()))
        answered.release()
        assert (
            persist(f"cases/{case['id']}", verdict | {"confidence": verdict["confidence"] % 10 + 1, "seconds": 1})[0]
            == 400
        )
        assert persist(f"cases/{case['id']}/1/8/0/0.jpg")[0] == 403
    return given


def test_eight_readers_while_the_server_is_killed_and_then_the_washout(study):
    port, answered, given, heard = s3.free_port(), threading.Semaphore(0), {}, {}

    def begin(pool, period, links):
        for reader, link in zip(READERS, links[1:], strict=True):
            own = heard[reader, period] = []
            given[reader, period] = pool.submit(read_all, link, len(given), own, answered)

    with ThreadPoolExecutor(8) as pool:
        for start in range(3):
            with serve(1, port=port) as process:
                if start == 0:
                    begin(pool, 1, links := process.links)
                assert process.links == links
                if start < 2:
                    assert all(answered.acquire(timeout=100) for _ in range(12))
                    process.kill()
                else:
                    assert all(len(work.result(100)) == 6 for work in given.values())
        for path in Path("out/answers").glob("*.json"):  # All but one reader finished 29 days ago.
            answer = read_document(str(path), FORMAT)
            then = datetime.now(UTC) - timedelta(27 if answer["reader"] == "R0" else 29)
            write_document(str(path), FORMAT, **answer | {"answered": then.isoformat()})
        with serve(2, port=port):
            waiting, ready = (fetch(link, "current")[1] for link in links[1:3])
            assert "washout" in waiting["closed"] and "case" not in waiting and "case" in ready
            assert fetch(links[1], "progress")[0] == fetch(links[0], "current")[0] == 403
            wrong = {"diagnosis": "other", "confidence": 5, "seconds": 5}
            for verdict in [wrong, wrong | {"diagnosis": None}, wrong | {"diagnosis": "benign", "confidence": 11}]:
                assert fetch(links[2], f"cases/{ready['case']['id']}", verdict)[0] == 400
        with serve(2, "--washout-days", 20, port=port):
            begin(pool, 2, links)
            assert all(len(work.result(100)) == 6 for work in given.values())

    reads, columns = read_csv("out/reads.csv"), ["reader", "period", "condition", "case"]
    assert reads[columns].values.tolist() == study[columns].values.tolist()
    for (reader, period), rows in reads.groupby(["reader", "period"]):
        assert rows[["diagnosis", "confidence"]].values.tolist() == given[reader, period].result()
        for state, row in zip(heard[reader, period], rows.itertuples(), strict=True):
            case = state.pop("case")
            assert case.pop("suggestion", None) == (call_of(row.case) if row.condition == "assisted" else None)
            assert case.pop("choices") == CLASSES
            assert not any(word in json.dumps([state, case]) for word in [*CLASSES, "secret"])
    results = pulmo_ray.readers_analyse("out/reads.csv", resamples=100, permutations=100, out="analysed").table
    assert {"odds_ratio", "time_ratio", "confidence_difference", "strict_harm"} <= set(results["analysis"])


def test_a_slide_that_cannot_be_shown_is_passed_and_a_changed_study_is_refused(pulmo, study):
    case = study["case"].iloc[0]
    Path(f"slides/{case}-b.svs").write_bytes(b"damaged")
    with serve(1) as process:
        state = fetch(link := process.links[1], "current")[1]
        assert state["case"]["slides"][1] is None
        assert fetch(link, f"cases/{state['case']['id']}/1/8/0/0.jpg") == (404, b"404: Not Found")
        assert (
            fetch(link, f"cases/{state['case']['id']}", dict.fromkeys(["diagnosis", "confidence", "seconds"]))[0] == 200
        )
        assert "is locked" in pulmo(*COMMAND.split(), 1, status=2).err
    assert read_csv("out/reads.csv")["diagnosis"].isna().tolist() == [True]

    calls = pd.read_csv("predictions.csv")
    calls.assign(call=next(name for name in CLASSES if name != call_of(case))).to_csv("predictions.csv", index=False)
    assert "now calls" in pulmo(*COMMAND.split(), 1, status=2).err
    calls.rename(columns={"prob_benign": "prob_normal"}).to_csv("predictions.csv", index=False)
    assert "same names" in pulmo(*COMMAND.split(), 1, status=2).err
    calls[1:].to_csv("predictions.csv", index=False)
    assert "lacks 1 case of the study: secret0" in pulmo(*COMMAND.split(), 1, status=2).err
    Path("slides/secret3-a.svs").unlink()
    assert "lacks 1 slide of the study: secret3-a" in pulmo(*COMMAND.split(), 1, status=2).err
