import copy
import os
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from pulmo_ray.base.errors import InputError, SlideError
from pulmo_ray.encoders import cpu, embedder
from pulmo_ray.encoders.catalogue import CATALOGUE, EncoderSpec
from pulmo_ray.encoders.embedder import Embedder
from pulmo_ray.encoders.network import Network, build_backbone, load_network
from pulmo_ray.encoders.resolve import Encoder, resolve_encoders
from pulmo_ray.encoders.runner import make_runner
from pulmo_ray.study.estimate import cost_of
from tests.support import cosines, section

# In millions, as published.
SIZES = {"resnet50": 8.5, "uni": 303, "uni2-h": 681, "virchow": 631, "virchow2": 631, "pulmofoundation": 631}
SIZES |= {
    "prov-gigapath": 1135,
    "ctranspath": 27.5,
    "h-optimus-0": 1135,
    "h-optimus-1": 1135,
    "h0-mini": 86,
    "gpfm": 303,
}
SIZES |= {
    "kaiko-s8": 21.7,
    "kaiko-s16": 21.7,
    "kaiko-b8": 86,
    "kaiko-b16": 86,
    "kaiko-l14": 303,
    "lunit-s8": 21.7,
    "lunit-s16": 21.7,
}
SIZES |= {"phikon": 86, "phikon-v2": 303, "hibou-b": 86, "hibou-l": 304, "midnight": 1135, "keep": 305, "mstar": 303}
TILES = np.stack([section()[y : y + 224, 600:824] for y in (0, 500, 760)])


@pytest.mark.parametrize("name", [name for name, spec in CATALOGUE.items() if not spec.needs_its_makers_code])
def test_parameter_counts_and_output_sizes(name):
    with torch.device("meta"):
        network = Network(CATALOGUE[name], build_backbone(CATALOGUE[name])).eval()
        assert network(torch.zeros(2, 224, 224, 3, dtype=torch.uint8)).shape == (2, CATALOGUE[name].width)
    assert sum(p.numel() for p in network.parameters()) / 1e6 == pytest.approx(SIZES[name], rel=0.01)


def narrow(name):
    spec = CATALOGUE[name]
    return replace(spec, arguments=spec.arguments | {"embed_dim": 48, "depth": 2, "num_heads": 2, "mlp_ratio": 4})


def shaken(spec):
    """With norms and layer scales that are not the identity, so that a mistake in them shows."""
    torch.manual_seed(0)
    backbone = build_backbone(spec).eval()
    for name, value in backbone.state_dict().items():
        if value.is_floating_point() and value.ndim == 1:
            value.uniform_(0.5, 1) if name.endswith(("weight", "var", "gamma")) else value.normal_(0, 0.1)
    return backbone


def normalised(spec):
    mean, std = (torch.tensor(values)[:, None, None] for values in (spec.transform.mean, spec.transform.std))
    return (torch.from_numpy(TILES).permute(0, 3, 1, 2) / 255 - mean) / std


@pytest.mark.parametrize(
    ("name", "first_patch"), [("uni", None), ("uni2-h", None), ("prov-gigapath", None), ("virchow", 1), ("virchow2", 5)]
)
@torch.no_grad()
def test_narrow_models_load_and_pool_as_published(tmp_path, name, first_patch):
    spec = narrow(name)
    backbone = shaken(spec)
    torch.save(backbone.state_dict(), tmp_path / "weights.bin")
    tokens = backbone.forward_features(normalised(spec))
    expected = torch.cat([tokens[:, 0], tokens[:, first_patch:].mean(1)], 1) if first_patch else tokens[:, 0]
    features = Embedder(Encoder(spec, (tmp_path / "weights.bin",), ""), "cpu", "fp32")(TILES)
    np.testing.assert_allclose(features, expected, atol=3e-3)


@torch.no_grad()
def test_pulmofoundation_merges_every_lora_tensor_or_refuses(tmp_path):
    spec = narrow("pulmofoundation")
    base = shaken(spec)
    save_file(base.state_dict(), tmp_path / "base.safetensors")
    adapted, teacher = copy.deepcopy(base), {"head.mlp.0.weight": torch.zeros(3)}
    for name, layer in adapted.named_modules():
        if name.endswith(("attn.qkv", "attn.proj")):
            down, up = torch.randn(8, layer.in_features) / 9, torch.randn(layer.out_features, 8) / 9
            layer.register_forward_hook(lambda _, x, y, down=down, up=up: y + 2 * x[0] @ down.T @ up.T)
            prefix = f"backbone.base_model.model.{name}"
            teacher |= {f"{prefix}.lora_A.default.weight": down, f"{prefix}.lora_B.default.weight": up}
            teacher[f"{prefix}.base_layer.weight"] = layer.weight
    encoder = Encoder(spec, (tmp_path / "base.safetensors", tmp_path / "lora.pth"), "", lora_alphas=(16,))
    torch.save({"teacher": teacher, "epoch": 2}, encoder.files[1])
    tiles = torch.from_numpy(TILES)
    torch.testing.assert_close(load_network(encoder)(tiles), Network(spec, adapted)(tiles), atol=1e-4, rtol=0)
    del teacher["backbone.base_model.model.blocks.1.attn.proj.lora_B.default.weight"]
    torch.save({"teacher": teacher}, encoder.files[1])
    with pytest.raises(InputError, match="lacks 1 of the 8 LoRA"):
        load_network(encoder)


@torch.no_grad()
def test_ctranspath_loads_from_the_layout_of_timm_0_5(tmp_path):
    spec = replace(CATALOGUE["ctranspath"], arguments={"embed_dim": 48, "depths": (2, 2, 2, 2)})
    backbone = shaken(spec)
    old = {
        "layers.0.blocks.1.attn_mask": torch.zeros(1),
        "layers.0.blocks.0.attn.relative_position_index": torch.zeros(1),
    }
    for key, value in backbone.state_dict().items():
        old[f"layers.{int(key[7]) - 1}{key[8:]}" if ".downsample." in key else key] = value
    torch.save({"model": old}, tmp_path / "ctranspath.pth")
    features = load_network(Encoder(spec, (tmp_path / "ctranspath.pth",), ""))(torch.from_numpy(TILES))
    torch.testing.assert_close(features, backbone(normalised(spec)), atol=1e-4, rtol=0)


def test_missing_tensors_and_pickled_code_are_refused(tmp_path):
    spec, path = narrow("uni"), tmp_path / "weights.bin"
    state = shaken(spec).state_dict()
    del state["blocks.1.ls2.gamma"]
    for content, cause in [(state, r"missing: blocks\.1\.ls2\.gamma"), ({"model": os.getcwd}, "holds Python objects")]:
        torch.save(content, path)
        with pytest.raises(InputError, match=cause):
            load_network(Encoder(spec, (path,), ""))


@pytest.mark.parametrize("architecture", ["resnet18", "resnet26", "convnext_atto"])
@torch.no_grad()
def test_the_tuned_path_equals_timm_however_tiles_are_batched(architecture):
    spec = EncoderSpec(name="x", architecture=architecture, pooling="model")
    backbone = shaken(spec)
    run = make_runner(Network(spec, backbone).eval(), "cpu", "fp32", False)
    assert cosines(run(TILES), backbone(normalised(spec))).min() > 0.999999
    np.testing.assert_array_equal(run(TILES)[2:], run(TILES[2:]))


@pytest.mark.parametrize("name", ["uni", "virchow2", "kaiko-s16", "midnight"])
@torch.no_grad()
def test_a_fused_vit_equals_timm_on_any_processor(name):
    spec = narrow(name)
    backbone = shaken(spec)
    expected = backbone.forward_features(normalised(spec))
    found = cpu.fuse(backbone, torch.float32, spec.pooling).forward_features(normalised(spec))
    torch.testing.assert_close(found, expected[:, :1] if spec.pooling == "cls" else expected, atol=1e-4, rtol=0)


def faulty_precision(monkeypatch, spoil):
    def make(network, device, precision, compiled, is_mixed=False):
        run = make_runner(network, device, "fp32", compiled)
        return run if precision == "fp32" else lambda tiles: spoil(run(tiles), tiles)

    monkeypatch.setattr(embedder, "make_runner", make)
    monkeypatch.setattr(embedder, "fast_precisions", lambda device: ["bf16"])


def test_a_precision_that_disagrees_with_float32_is_not_used(tiny, monkeypatch):
    faulty_precision(monkeypatch, lambda features, _: features + 0.2)
    [encoder] = resolve_encoders([str(tiny)])
    embed = Embedder(encoder, "cpu")
    embed(TILES)
    assert embed.precision == "fp32"
    with pytest.raises(InputError, match="cosine with float32"):
        Embedder(encoder, "cpu", "bf16")(TILES)


def test_overflow_is_redone_in_float32_and_never_stored(tiny, monkeypatch):
    faulty_precision(monkeypatch, lambda features, tiles: np.where(tiles[:, :1, 0, 0] == 0, np.nan, features))
    [encoder] = resolve_encoders([str(tiny)])
    embed, black = Embedder(encoder, "cpu"), TILES * (np.arange(224) > 99).astype(np.uint8)[:, None]
    embed(TILES)
    assert embed.precision == "bf16"
    np.testing.assert_array_equal(embed(black), Embedder(encoder, "cpu", "fp32")(black))
    monkeypatch.setattr(embedder, "make_runner", lambda *_: lambda tiles: np.full((len(tiles), 32), 1e6))
    embed._exact = None
    with pytest.raises(SlideError, match="not finite"):
        embed(black)


def test_blank_tiles_are_encoded_in_float32(tiny, monkeypatch):
    faulty_precision(monkeypatch, lambda features, tiles: features + (tiles.std(axis=(1, 2, 3)) < 1)[:, None])
    [encoder] = resolve_encoders([str(tiny)])
    embed, tiles = Embedder(encoder, "cpu"), np.concatenate([TILES, np.full_like(TILES[:1], 255)])
    np.testing.assert_array_equal(embed(tiles), Embedder(encoder, "cpu", "fp32")(tiles))
    assert embed.precision == "bf16"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("compile", ["off", "on"])
def test_cuda_agrees_with_the_cpu(tiny, compile):
    [encoder] = resolve_encoders([str(tiny)])
    tiles = np.tile(TILES, (100, 1, 1, 1))
    assert (
        cosines(Embedder(encoder, "cuda", compile=compile)(tiles), Embedder(encoder, "cpu", "fp32")(tiles)).min()
        > 0.999
    )


def test_local_weights_are_found_by_the_encoders_name(tmp_path):
    (tmp_path / "resnet50").mkdir()
    save_file(timm.create_model("resnet50").state_dict(), tmp_path / "resnet50/model.safetensors")
    [encoder] = resolve_encoders(["ResNet50"], str(tmp_path))
    assert load_network(encoder)(torch.from_numpy(TILES[:1])).shape == (1, 1024)


def test_a_gated_model_says_how_to_get_it_before_ray_starts(tmp_path):
    class Gate(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

        do_GET = do_HEAD

    (tmp_path / "a.svs").write_text("never opened")
    script = "import sys; from pulmo_ray.cli.main import main; print(main(sys.argv[1:]), 'ray' in sys.modules)"
    with HTTPServer(("127.0.0.1", 0), Gate) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hf")}
        arguments = ["extract", tmp_path / "a.svs", "--encoder", "virchow2", "--out", tmp_path / "store"]
        done = subprocess.run([sys.executable, "-c", script, *arguments], env=env, capture_output=True, text=True)
        hub.shutdown()
    assert done.stdout.split() == ["2", "False"]
    assert "huggingface.co/paige-ai/Virchow2" in done.stderr and "HF_TOKEN" in done.stderr


def test_a_dry_run_counts_the_published_operations():
    flops, width = cost_of(Encoder(CATALOGUE["uni"], (), ""))
    assert (flops, width) == (pytest.approx(2 * 61.6e9, rel=0.01), 1024)
