"""Which slides to pretrain on."""

from pulmo_ray.base.tables import TABLE_SUFFIXES
from pulmo_ray.cohort.exposure import excluded
from pulmo_ray.config.pretrain import PretrainConfig
from pulmo_ray.slides.sources import Source, find_slides


def chosen_slides(config: PretrainConfig) -> tuple[list[Source], list[str]]:
    """Return the slides that --exclude leaves, and notes."""
    sources, notes = find_slides(config)
    if not config.exclude:
        return sources, notes
    manifest = config.slides if config.slides.lower().endswith(TABLE_SUFFIXES) else None
    links = list(filter(None, [config.slide_table, manifest]))
    left_out, remarks = excluded(config, config.exclude, links, [source.slide_id for source in sources])
    return [source for source in sources if source.slide_id not in left_out], notes + remarks
