"""`pulmo convert`: a released PulmoFoundation head -> a model folder with the paper's recipe."""

import tempfile
from pathlib import Path

import pandas as pd
from safetensors.torch import save

from pulmo_ray.base import storage
from pulmo_ray.base.checkpoints import load_strictly, read_checkpoint
from pulmo_ray.base.errors import InputError, suggest
from pulmo_ray.base.manifest import output_folder
from pulmo_ray.base.names import base_name
from pulmo_ray.base.outcome import Outcome, summary
from pulmo_ray.base.records import Recipe
from pulmo_ray.config.predict import ConvertConfig
from pulmo_ray.encoders.catalogue import CATALOGUE
from pulmo_ray.encoders.resolve import store_name
from pulmo_ray.mil.card import CARD, Architecture, find_card, fold_file, write_folder
from pulmo_ray.mil.card_text import CARD_TEXT, card_text
from pulmo_ray.mil.model import Model
from pulmo_ray.tasks.registry import task_of_head


def run(config: ConvertConfig) -> Outcome:
    if (spec := CATALOGUE.get(store_name(config.encoder))) is None:
        raise InputError(f"Unknown encoder '{config.encoder}'. {suggest(config.encoder, CATALOGUE)}")
    if not storage.stat(config.head):
        raise InputError(f"{config.head}: no such file. Check the path.")
    if (earlier := find_card(config.out)) and earlier.patients:
        raise InputError(f"{config.out} holds a trained model, which would be lost. Use another --out.")
    with tempfile.TemporaryDirectory() as scratch:
        (copy := Path(scratch, base_name(config.head))).write_bytes(storage.read(config.head))
        try:
            state = {key.removeprefix("module."): value for key, value in read_checkpoint(copy, "state_dict").items()}
        except InputError as error:
            raise InputError(str(error).replace(str(copy), config.head)) from error
    if any(key not in state or state[key].ndim != 2 for key in ("feature.0.weight", "classifier.0.weight")):
        raise InputError(f"{config.head} is not an ABMIL head: it lacks feature.0.weight or classifier.0.weight.")
    width, outputs = state["feature.0.weight"].shape[1], len(state["classifier.0.weight"])
    if width != spec.width:
        raise InputError(f"{config.head} takes {width} values, and {spec.name} gives {spec.width}. Use --encoder.")
    task, notes = task_of_head(config, outputs)
    design = Architecture.of(task, "abmil", {}, width)
    model = Model(design)
    load_strictly(model.net, state, f"{config.head} is not an ABMIL head")
    recipe = Recipe(encoder=spec.name, transform=spec.transform, pooling=spec.pooling, tiling="paper")
    with output_folder(config.out, "convert", [CARD_TEXT], state=[CARD, fold_file(0), fold_file(1)]) as output:
        card = write_folder(config.out, [save(model.state_dict())], **design.model_dump(), recipe=recipe)
        output.write(CARD_TEXT, card_text(card))
    lines = [f"ABMIL on {spec.name}, for {', '.join(task.classes) or task.kind}.", *notes]
    return Outcome(summary(lines, model=config.out), pd.DataFrame({"class": task.classes}))
