"""Which encoder and recipe a model needs, and whether some features were made that way."""

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.plug_ins import is_given, is_plug_in
from pulmo_ray.base.records import Recipe, with_tile_size_of
from pulmo_ray.config.options import flag
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.config.slides import TilingOptions
from pulmo_ray.encoders.resolve import Encoder, recipe_of, typed_name
from pulmo_ray.inference.models import TrainedModel


def require_recipe(model: TrainedModel, found: Recipe, where: str, config: PredictConfig) -> None:
    """The features must be made as the model's were, in all that is known of both."""
    wanted = model.card.recipe
    if found == wanted:
        return
    if not (wanted.is_unknown and found.is_unknown):
        if (wanted.is_unknown or found.is_unknown) and not config.assume_recipe:
            side = f"{model.url} was trained on" if wanted.is_unknown else f"{where} holds"
            raise InputError(
                f"{side} imported features, whose recipe is unknown. If both sides have the same weights, tile size "
                "and preprocessing, say so with --assume-recipe."
            )
    elif not config.assume_recipe:
        wanted.require_same(
            with_tile_size_of(wanted, found), where, f"{model.url} cannot use them, unless you give --assume-recipe."
        )
    ours, theirs = dict(wanted), dict(found)
    unknown = {name for name in ours if None in (ours[name], theirs[name])} | {"imported_from", "pretrained"}
    if wanted.tiling and found.tiling:
        unknown.discard("tile_um")
    # Other tools state the tile's size in pixels of a nominal magnification.
    elif wanted.tile_um and found.tile_um and abs(wanted.tile_um / found.tile_um - 1) <= 0.1:
        unknown.add("tile_um")
    if (config.encoder and config.assume_recipe) or wanted.has_weights_of(found):
        unknown.add("encoder")
    assumed = wanted.model_copy(update={name: theirs[name] for name in unknown})
    assumed.require_same(found, where, f"{model.url} cannot use them. Predict from the slides, or with its weights.")


def encoder_name(model: TrainedModel, config: PredictConfig) -> str:
    recipe, folder = model.card.recipe, model.card.encoder_folder
    if recipe.is_unknown:
        require_recipe(model, Recipe(encoder=recipe.encoder), config.slides, config)
    elif not folder and not (recipe.imported_from and config.encoder):
        return typed_name(recipe.encoder)
    if not config.encoder and folder and is_plug_in(folder):
        if not is_given(folder):
            raise InputError(f"{model.url} needs the plug-in {folder}. To run that code, give --encoder {folder}.")
    elif not config.encoder and folder and not storage.list_files(folder):
        raise InputError(f"{model.url} needs the encoder that was at {folder}. Say where it is now with --encoder.")
    return config.encoder or folder or recipe.encoder


def recipe_for(model: TrainedModel, encoder: Encoder, config: PredictConfig) -> Recipe:
    """Return the model's own recipe, with the options filling in only what it leaves unknown."""
    wanted = model.card.recipe
    known = ({"tiling": wanted.tiling, "tile_um": wanted.tile_um} if wanted.tiling else {}) | (
        wanted.tissue.model_dump(exclude={"method"}) if wanted.tissue else {}
    )
    for name in known.keys() & config.model_fields_set & TilingOptions.model_fields.keys():
        if getattr(config, name) != known[name]:
            raise InputError(f"{flag(name)}: the recipe of {model.url} decides this, and has {known[name]}.")
    if not wanted.tiling and not config.tile_um:
        known["tile_um"] = wanted.tile_um
    recipe = recipe_of(encoder, config.model_copy(update=known)).naming_weights_as(wanted)
    if wanted.has_weights_of(recipe):  # Its folder may have been renamed.
        recipe = recipe.model_copy(update={"encoder": wanted.encoder})
    require_recipe(model, recipe, f"The encoder at {encoder.files[-1] if encoder.files else encoder.folder}", config)
    if encoder.spec.width not in (None, model.card.width):
        raise InputError(f"{model.url} takes {model.card.width} values a tile, not {encoder.spec.name}'s.")
    return recipe
