"""How fits are placed on GPUs, with an executor that stands in for the cards."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

import pulmo_ray
from pulmo_ray.base.executor import Node, Workers
from pulmo_ray.crossval import trials
from pulmo_ray.dino.trainer import pass_size
from pulmo_ray.pipelines import train
from pulmo_ray.pipelines.runtime.executors import InProcess
from tests.support import toy_cohort


@pytest.mark.parametrize(("gigabytes", "shares"), [(80, [0.25, 0.25, 1]), (6, [0.5, 0.5, 1]), (3, [1])])
def test_a_fit_that_runs_out_of_memory_on_its_share_gets_a_whole_card(gigabytes, shares, tmp_path, monkeypatch):
    booked, fit_fold = [], trials.fit_fold

    class Cards(InProcess):
        def run_one(self, job, booking):
            booked.append(booking.gpus)
            replace(job, job=replace(job.job, device="cpu")).run(1)

    def fit(job, threads, until):
        if job.setup.fold == 0 and (booked[-1] < 1 or gigabytes == 3):
            raise torch.OutOfMemoryError
        return fit_fold(job, threads, until)

    cards = Cards(Workers("cuda", [Node(8, 1, 1e11)], gpu_memory=gigabytes * 1e9))
    monkeypatch.setattr(train, "open_executor", contextmanager(lambda *_: (yield cards)))
    monkeypatch.setattr(trials, "fit_fold", fit)
    store, labels = toy_cohort(tmp_path)
    options = {
        "labels": labels,
        "target": "label",
        "aggregator": "abmil",
        "folds": 2,
        "epochs": 1,
        "out": tmp_path / "o",
    }
    if gigabytes == 3:
        with pytest.raises(pulmo_ray.InputError, match="does not fit the GPU's memory"):
            pulmo_ray.train(store, **options)
    else:
        assert len(pulmo_ray.train(store, **options).read("predictions")) == 30
    assert booked == shares


def test_a_batch_is_split_evenly_where_it_can_be():
    assert [pass_size(tiles, 64) for tiles in (10, 64, 96, 192, 200, 67)] == [10, 64, 48, 64, 50, 64]
