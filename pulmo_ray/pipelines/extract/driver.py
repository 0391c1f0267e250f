"""The stages of an extraction, in order."""

import time
from functools import partial

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, some
from pulmo_ray.base.outcome import Outcome
from pulmo_ray.base.records import Recipe
from pulmo_ray.config.slides import ExtractConfig
from pulmo_ray.encoders.resolve import Encoder, resolve_encoders
from pulmo_ray.features.ledger import Ledger, save_all, slide_table, tally
from pulmo_ray.features.store import Store
from pulmo_ray.pipelines.extract.collector import Collector
from pulmo_ray.pipelines.extract.plan import Job, divide, plan_jobs
from pulmo_ray.pipelines.extract.workers import EncodeTiles, read_job
from pulmo_ray.pipelines.runtime.resources import choose_device, live_nodes, plan_layout
from pulmo_ray.pipelines.runtime.session import ray_session
from pulmo_ray.pipelines.runtime.shipping import Shipment
from pulmo_ray.pipelines.runtime.stream import CRASHED, stream
from pulmo_ray.slides.sources import collisions, describe_collision, find_slides

# Tiles to a message: about a second of a CPU's work, or several batches of a GPU's.
_MESSAGE_TILES = {"cpu": 64, "cuda": 512}
# Compiling takes up to a minute, which this many bytes of slides to each encoder repay.
_COMPILE_FROM_BYTES = {"cpu": 500e6, "cuda": 20e9}


def run(config: ExtractConfig) -> Outcome:
    started = time.perf_counter()
    sources, notes = find_slides(config)
    if groups := collisions(sources):
        raise InputError(f"In {config.slides}, {describe_collision(groups[0])}.")
    encoders = resolve_encoders(config.encoder, config.weights)
    store = Store(config.out)
    ledgers = {encoder.spec.name: Ledger(store, _recipe(encoder, config)) for encoder in encoders}
    jobs = plan_jobs(sources, ledgers, config.precision)
    save_all(store, ledgers.values())  # Also finds out now whether the store can be written.
    encoded = _extract(jobs, encoders, ledgers, config, sum(source.size for source in sources)) if jobs else 0

    table = slide_table((s.slide_id, name, ledgers[name].entries[s.slide_id]) for s in sources for name in ledgers)
    failed = table[table["status"] == "failed"]
    failures = list(dict.fromkeys(failed["slide_id"] + ": " + failed["reason"]))
    listing = storage.join(store.url, "slides.csv")
    if failures and not (table["status"] == "done").any():
        raise InputError(f"No slide is usable. {some(failures, 3)}. All are listed in {listing}.")
    lines = [f"{name}: {tally(rows)}" for name, rows in table.groupby("encoder")]
    if dropped := table.groupby("slide_id")["dropped_tiles"].max().sum():
        notes.append(f"Dropped {dropped:,} damaged tiles.")
    seconds = time.perf_counter() - started
    work = f"Encoded {encoded:,} tiles in {seconds:.0f} s ({encoded / seconds:,.0f} tiles/s)."
    lines += [*notes, work if encoded else "Nothing new to encode.", f"Features: {store.url}", f"Slides:   {listing}"]
    return Outcome("\n".join(lines), table, failures)


def _recipe(encoder: Encoder, config: ExtractConfig) -> Recipe:
    spec = encoder.spec
    return Recipe(
        encoder=spec.name,
        weights=encoder.digest,
        transform=spec.transform,
        pooling=spec.pooling,
        tiling=config.tiling,
        tile_um=config.field_of_view(spec.tile_um),
        tissue=config.tissue,
    )


def _extract(
    jobs: list[Job], encoders: list[Encoder], ledgers: dict[str, Ledger], config: ExtractConfig, slide_bytes: int
) -> int:
    """Run the jobs on Ray, and return the number of tiles encoded.

    `slide_bytes` counts finished slides too: a resumed run must compute as the first did, to the last bit.
    """
    needed = [encoder for encoder in encoders if any(encoder.spec.name in job.known for job in jobs)]
    remote = any(storage.is_remote(job.source.url) for job in jobs)
    with ray_session(config.address), Collector(jobs, ledgers) as collector:
        nodes = list(live_nodes().values())
        device = choose_device(config.device, nodes)
        shipments = [Shipment.of(encoder.files, encoder.digest) for encoder in needed]
        layout = plan_layout(nodes, device, sum(s.size for s in shipments), slide_bytes, remote)
        actors = layout.encoders or max(sum(node.gpus for node in nodes), 1)
        is_long = slide_bytes / actors > _COMPILE_FROM_BYTES[device]
        compile = "off" if config.compile == "auto" and not is_long else config.compile
        readers = layout.readers or sum(node.cpus for node in nodes)
        message_bytes = _MESSAGE_TILES[device] * sum(3 * encoder.spec.transform.size**2 for encoder in needed)
        recipes = {name: ledger.recipe for name, ledger in ledgers.items()}
        for message in stream(
            lambda: divide(collector.unfinished(), readers),
            partial(
                read_job,
                recipes=recipes,
                batch=_MESSAGE_TILES[device],
                cache_gb=config.cache_gb,
                exact=config.precision == "fp32",
            ),
            layout,
            partial(EncodeTiles, needed, shipments, device, layout.threads, config.precision, compile),
            queue_bytes=message_bytes * 8 * (actors + readers) if layout.encoders else None,
        ):
            collector.take(message)
        collector.fail_unfinished(CRASHED)
    return collector.encoded
