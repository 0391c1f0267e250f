"""Training on a group of Ray Train workers, watched from the driver."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pulmo_ray.base import storage
from pulmo_ray.base.executor import Workers
from pulmo_ray.base.progress import progress_bar
from pulmo_ray.config.pretrain import DinoOptions, PretrainConfig
from pulmo_ray.dino.corpus import Corpus
from pulmo_ray.encoders.resolve import Encoder
from pulmo_ray.pipelines.runtime.groups import queue_to_driver, run_group
from pulmo_ray.pipelines.runtime.shared_weights import SharedWeights
from pulmo_ray.report.board import EVENTS, Board

CHECKPOINT = "checkpoint.safetensors"
_COMPILE_FROM_TILES = 100_000


@dataclass(frozen=True)
class PretrainingJob:
    """What each worker of a pretraining run is given.

    `news` takes lists of history's rows, and in the end the adapter's two files.
    """

    encoder: Encoder
    weights: SharedWeights
    corpus: Corpus
    options: DinoOptions
    device: str
    compile: bool
    checkpoint: str
    news: Any

    def __call__(self, threads: int) -> None:
        from pulmo_ray.base.devices import prepare_process
        from pulmo_ray.dino.loop import train
        from pulmo_ray.dino.student import adapter_files
        from pulmo_ray.dino.trainer import Trainer
        from pulmo_ray.encoders.network import load_network

        prepare_process(threads)
        with self.weights.received() as files:
            trainer = Trainer(load_network(replace(self.encoder, files=files)), self.options, self.device, self.compile)
        train(trainer, self.corpus, self.checkpoint, self.news.put)
        if trainer.rank == 0:
            self.news.put(adapter_files(trainer.teacher))


def run_training(
    encoder: Encoder, corpus: Corpus, options: DinoOptions, workers: Workers, config: PretrainConfig
) -> tuple[list[dict[str, float]], tuple[bytes, bytes]]:
    """The history, and the adapter's weights and config."""
    is_long = workers.device == "cuda" and options.steps * options.batch >= _COMPILE_FROM_TILES * config.workers
    checkpoint = storage.join(config.out, CHECKPOINT)
    compile = config.compile == "on" or (config.compile == "auto" and is_long)
    weights = SharedWeights.of(encoder.files, encoder.digest)
    with queue_to_driver() as news, ThreadPoolExecutor(1) as watcher:
        job = PretrainingJob(encoder, weights, corpus, options, workers.device, compile, checkpoint, news)
        watched = watcher.submit(_follow, news, config)
        try:
            run_group(job, "Pretraining", config.workers, workers)
        finally:
            news.put(None)
        return watched.result()


def _follow(news: Any, config: PretrainConfig) -> tuple[list[dict[str, float]], Any]:
    """A restarted group sends again the rows that are known, and then those that it makes again."""
    rows, files = dict[int, dict[str, float]](), None
    with (
        Board(partial(storage.write, storage.join(config.out, "tensorboard", EVENTS))) as board,
        progress_bar("pretrain", "steps", config.steps) as bar,
    ):
        while (message := news.get()) is not None:
            if isinstance(message, tuple):
                files = message
                continue
            for row in message:
                if (step := row["step"]) not in rows:
                    board.scalars({name: value for name, value in row.items() if name != "step"}, step)
                rows[step] = row
                bar.set_postfix_str(f"loss {row['loss']:.3f}, {row['tiles_per_s']:,.1f} tiles/s", refresh=False)
            if len(message) != 1:  # A start, with the rows so far. The rate counts from here.
                bar.n = bar.last_print_n = max(rows, default=0)
                bar.unpause()
            bar.update(max(rows, default=0) - bar.n)
            board.share()
    return list(rows.values()), files
