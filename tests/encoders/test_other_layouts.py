"""Weights that transformers or other code saved, against what that code computes."""

import json
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import pulmo_ray
from pulmo_ray.base import hub_code
from pulmo_ray.base.errors import InputError
from pulmo_ray.encoders import catalogue
from pulmo_ray.encoders.catalogue import CATALOGUE
from pulmo_ray.encoders.network import load_network
from pulmo_ray.encoders.resolve import Encoder, resolve_encoders, store_name, typed_name
from tests.encoders.test_encoders import TILES, normalised
from tests.support import cosines, make_slide, section, shards_of

NARROW = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
GATED = {"use_swiglu_ffn": True, "patch_size": 14}
# As each row's makers configure it, but narrow.
CONFIGS = {
    "phikon": transformers.ViTConfig(**NARROW, intermediate_size=192),
    "phikon-v2": transformers.Dinov2Config(**NARROW, patch_size=16, image_size=224),
    "hibou-b": transformers.Dinov2WithRegistersConfig(**NARROW, **GATED, image_size=224, num_register_tokens=4),
    "hibou-l": transformers.Dinov2WithRegistersConfig(**NARROW, **GATED, image_size=518, num_register_tokens=4),
    "midnight": transformers.Dinov2Config(**NARROW, **GATED, image_size=518),
}


def shaken(model):
    torch.manual_seed(0)
    for value in model.state_dict().values():
        value.uniform_(0.5, 1) if value.ndim == 1 else value.normal_(0, 0.05)
    return model.eval()


def narrowed(name):
    spec = CATALOGUE[name]
    return replace(spec, arguments=spec.arguments | {"embed_dim": 48, "depth": 2, "num_heads": 2})


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_a_row_and_a_folder_give_what_transformers_gives(name, tmp_path):
    (model := shaken(transformers.AutoModel.from_config(CONFIGS[name]))).save_pretrained(tmp_path)
    spec = narrowed(name)
    tokens = model(normalised(spec)).last_hidden_state
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1) if name == "midnight" else tokens[:, 0]
    network = load_network(Encoder(spec, (tmp_path / "model.safetensors",), ""))
    torch.testing.assert_close(network(torch.from_numpy(TILES)), expected, atol=1e-4, rtol=0)

    steps = {"size": 224, "image_mean": spec.transform.mean, "image_std": spec.transform.std}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(steps))
    np.testing.assert_allclose(pulmo_ray.embed(TILES, tmp_path, precision="fp32"), tokens[:, 0], atol=3e-3)


@pytest.mark.parametrize("name", ["keep", "mstar"])
@torch.no_grad()
def test_rows_in_timms_layout(name, tmp_path):
    spec = narrowed(name)
    tower = shaken(timm.create_model("vit_large_patch16_224", num_classes=0, **spec.arguments))
    state, expected = tower.state_dict(), tower(normalised(spec))
    if name == "keep":
        head = nn.Sequential(nn.Linear(48, 768), nn.GELU(), nn.Linear(768, 768))
        state = {f"visual.{key.replace('gamma', 'weight')}": value for key, value in state.items()}
        state |= head.state_dict(prefix="visual_head.") | {"text.embeddings.weight": torch.zeros(3)}
        expected = nn.functional.normalize(head(expected))
    save_file(state, tmp_path / "model.safetensors")
    network = load_network(Encoder(spec, (tmp_path / "model.safetensors",), ""))
    torch.testing.assert_close(network(torch.from_numpy(TILES)), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_dinov2_from_the_hub_is_transformers_and_can_be_taken_offline(pulmo, tmp_path):
    repo = "facebook/dinov2-small"
    pulmo("download", name := f"hf:{repo}", "--out", tmp_path)
    assert typed_name(store_name(name)) == name
    tiles = np.stack([section()[y : y + 256, 600:856] for y in (300, 500, 760)])
    inputs = transformers.AutoImageProcessor.from_pretrained(repo)(
        list(map(Image.fromarray, tiles)), return_tensors="pt"
    )
    expected = transformers.AutoModel.from_pretrained(repo)(**inputs).pooler_output
    assert cosines(pulmo_ray.embed(tiles, name, precision="fp32"), expected).min() > 0.99999
    assert cosines(pulmo_ray.embed(tiles, name), expected).min() > 0.999
    assert resolve_encoders([name], str(tmp_path))[0].files[0].is_relative_to(tmp_path)
    next(tmp_path.glob("*/model.safetensors")).write_text("mine")
    assert "would be overwritten" in pulmo("download", name, "--out", tmp_path, status=2).err


def test_a_store_and_its_model_keep_their_field_of_view_and_take_the_weights_in_another_file(
    cohort, tiny, tmp_path, monkeypatch
):
    row = replace(resolve_encoders([str(tiny)])[0].spec, name="row", files=catalogue.WEIGHT_FILES)
    monkeypatch.setitem(CATALOGUE, "row", row)
    pulmo_ray.extract(cohort / "slides", encoder="row", weights=tiny, out=tmp_path / "store")
    options = {"labels": cohort / "labels.csv", "target": "pattern", "aggregator": "mean", "folds": 2}
    pulmo_ray.train(tmp_path / "store", **options, out=tmp_path / "run")

    monkeypatch.setitem(CATALOGUE, "row", replace(row, tile_um=112))
    (tmp_path / "copy").mkdir()
    torch.save(state := load_file(tiny / "model.safetensors"), tmp_path / "copy/pytorch_model.bin")
    new = make_slide(tmp_path / "new.svs")
    for store, side in [("store", 256), ("other", 224)]:
        pulmo_ray.extract(new, encoder="row", weights=tmp_path / "copy", out=tmp_path / store)
        assert shards_of(tmp_path / store)["new"].info.tile_px == side
    pulmo_ray.extract(new, encoder="row", weights=tmp_path / "copy", tile_um=128, out=tmp_path / "colleague")
    found = [
        pulmo_ray.predict(source, model=tmp_path / "run", out=tmp_path / f"p{n}", **more).table["prob_solid"][0]
        for n, (source, more) in enumerate([(new, {"weights": tmp_path / "copy"}), (tmp_path / "colleague", {})])
    ]
    assert found[0] == pytest.approx(found[1])

    torch.save(state | {"cls_token": state["cls_token"] + 1}, tmp_path / "copy/pytorch_model.bin")
    shutil.rmtree(tmp_path / "p0")
    with pytest.raises(InputError, match="weights is"):
        pulmo_ray.predict(new, model=tmp_path / "run", weights=tmp_path / "copy", out=tmp_path / "p0")


class Pooled(nn.Module):
    """Stands in for gated models, with the methods that their makers document."""

    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(48, width)

    def forward(self, images):
        assert images.shape[-1] == 448
        return self.linear(nn.functional.adaptive_avg_pool2d(images, 4).flatten(1))

    def encode_image(self, images, proj_contrast, normalize):
        assert not proj_contrast and not normalize
        return self(images)

    def return_conch(self):
        return self, None

    def encode_slide_from_patch_features(self, features, coords, patch_size_lv0):
        assert coords.dtype == torch.int64 and coords.shape == (*features.shape[:2], 2)
        assert (coords.diff(dim=1) == patch_size_lv0).any()
        return features.amax(dim=1)

    def slide_representations(self, features):
        return {"image_embedding": features.mean(dim=1)[:, :1280]}


def test_adapters_call_their_makers_code_and_only_if_it_is_trusted(pulmo, cohort, tmp_path, monkeypatch):
    hub_code.hub_model.cache_clear()
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", lambda repo, trust_remote_code: Pooled(768))
    makers = SimpleNamespace(create_model_from_pretrained=lambda name, path: (Pooled(512), None))
    monkeypatch.setitem(sys.modules, "conch.open_clip_custom", makers)
    (tmp_path / "pytorch_model.bin").touch()
    assert pulmo_ray.embed(TILES, "conch", weights=tmp_path).shape == (3, 512)

    monkeypatch.chdir(tmp_path)
    for command in [
        f"extract {cohort}/slides --encoder conch-1.5 --tile-um 128 --out store",
        f"train store --labels {cohort}/labels.csv --target pattern --aggregator titan --folds 2 --out run",
        "predict store --model run --out predicted",
    ]:
        assert "--trust-remote-code" in pulmo(*command.split(), status=2).err
        pulmo(*command.split(), "--trust-remote-code")
    from pulmo_ray.mil.aggregators.frozen import Prism

    assert Prism(2560, 3)(torch.randn(9, 2560)).logits.shape == (3,)
    hub_code.hub_model.cache_clear()
