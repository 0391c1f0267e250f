import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from pulmo_ray.base.errors import InputError
from pulmo_ray.mil.aggregators import abmil, gigapath
from pulmo_ray.mil.aggregators.chief import Chief
from pulmo_ray.mil.aggregators.transmil import NystromLayer, Ppeg
from pulmo_ray.mil.interface import Target
from pulmo_ray.mil.layers import Dropout
from pulmo_ray.mil.registry import AGGREGATORS, build_aggregator
from pulmo_ray.tasks.survival import TimeToEvent
from tests.support import survival


@pytest.mark.parametrize(
    ("name", "width", "settings", "count"),
    [
        ("abmil", 1024, {}, 592_645),
        ("clam-sb", 1024, {}, 793_869),
        ("clam-mb", 1024, {}, 794_640),
        ("dsmil", 1024, {}, 168_200),
        ("transmil", 1024, {}, 2_673_172),
        ("mambamil", 1024, {}, 4_228_869),
        ("mambamil", 1024, {"rate": 1}, 3_985_157),
        ("hila", 1024, {"form": "code"}, 2_288_389),
        ("hila", 2560, {"form": "code"}, 3_074_821),
        ("gigapath", 1536, {}, 86_330_880 + 769 * 4),
    ],
)
def test_published_parameter_counts(name, width, settings, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in build_aggregator(name, width, 4, settings).parameters()) == count


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("tiles", [1, 3, 300])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name, spec in AGGREGATORS.items() if not spec.is_solver),
        ("hila", {"form": "code"}),
        ("clam-mb", {"subtyping": True}),
    ],
)
def test_every_aggregator_learns_from_any_bag(name, settings, tiles, bf16):
    torch.manual_seed(0)
    net = gigapath.GigaPath(8, 3, 32, 2) if name == "gigapath" else build_aggregator(name, 8, 3, settings)
    net.begin_stage(net.stages - 1)
    target = Target(1, lambda logits: -logits.float().log_softmax(0)[1])
    with torch.autocast("cpu", enabled=bf16):
        output = net(torch.randn(tiles, 8), torch.randint(50, (tiles, 2)), target)
    (target.loss(output.logits) + output.auxiliary).backward()
    gradients = torch.cat([p.grad.flatten() for p in net.parameters() if p.grad is not None])
    assert output.logits.shape == (3,) and gradients.isfinite().all() and gradients.any()
    assert output.attention.shape == (tiles,) and output.attention.sum().item() == pytest.approx(1, abs=1e-4)


def test_dropout_drops_a_quarter_and_keeps_the_mean():
    torch.manual_seed(0)
    kept = Dropout()(torch.ones(50_000, 8))
    assert (kept == 0).float().mean(dim=0).tolist() == pytest.approx([0.25] * 8, abs=0.01)
    assert kept.mean().item() == pytest.approx(1, abs=0.01)


def nystrom_by_the_book(layer, x):
    normed = functional.pad(layer.norm(x), (0, 0, -len(x) % 256, 0))
    q, k, v = layer.qkv(normed).view(-1, 3, 8, 64).permute(1, 2, 0, 3)
    q = q / 8
    q_marks, k_marks = (part.reshape(8, 256, -1, 64).mean(2) for part in (q, k))
    first, middle, last = ((a @ b.mT).softmax(-1) for a, b in [(q, k_marks), (q_marks, k_marks), (q_marks, k)])
    z, eye = middle.mT / (middle.sum(-1).max() * middle.sum(-2).max()), torch.eye(256)
    for _ in range(6):
        z = z @ (13 * eye - middle @ z @ (15 * eye - middle @ z @ (7 * eye - middle @ z))) / 4
    mixed = first @ z @ (last @ v) + layer.res_conv(v[None])[0]
    return x + layer.out(mixed.transpose(0, 1).flatten(1))[-len(x) :]


@torch.no_grad()
def test_transmils_shortcuts_change_nothing():
    torch.manual_seed(0)
    layer, position, x = NystromLayer().eval(), Ppeg(), torch.randn(625, 512)
    torch.testing.assert_close(layer(x)[0], nystrom_by_the_book(layer, x), atol=1e-4, rtol=0)
    for rows in (x, x[:9]):
        torch.testing.assert_close(layer(rows, first_only=True)[0], layer(rows)[0][:1], atol=1e-4, rtol=0)
    image = x.T.reshape(512, 25, 25)
    summed = image + sum(conv(functional.pad(image, [conv.kernel_size[0] // 2] * 4)) for conv in position.filters)
    torch.testing.assert_close(position(x), summed.flatten(1).T, atol=1e-4, rtol=0)


@pytest.mark.parametrize("length", [1, 7, 29])
def test_dilated_attention_token_by_token(length):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, length, 4, 6)
    branches, expected = ((4, 1), (9, 2), (64, 4)), torch.zeros(length, 4, 6)
    for token in range(length):
        for head in range(4):
            scores, values = [], []
            for width, ratio in branches:
                segment = min(width, length)
                offsets = range(head * ratio // 4, math.ceil(segment / ratio) * ratio, ratio)
                for offset in offsets if token % segment in offsets else ():
                    other = token // segment * segment + offset
                    is_real = offset < segment and other < length
                    scores.append(q[token, head] @ k[other, head] / 6**0.5 if is_real else torch.tensor(0.0))
                    values.append(v[other, head] if is_real else torch.zeros(6))
            expected[token, head] = torch.stack(scores).softmax(0) @ torch.stack(values)
    torch.testing.assert_close(gigapath.dilated_attention(q, k, v, branches), expected)


def released(shapes):
    state = {f"{key}.weight": torch.randn(shape) for key, shape in shapes.items()}
    return state | {f"{key}.bias": torch.randn(shape[0]) for key, shape in shapes.items()}


def test_released_slide_encoders_load_strictly(tmp_path):
    gates = {f"attention_net.3.attention_{name}.0": (256, 512) for name in "ab"} | {
        "attention_net.3.attention_c": (1, 256)
    }
    heads = dict.fromkeys(["classifiers", "instance_classifiers.0", "instance_classifiers.1"], (2, 512))
    rest = {
        "attention_net.0": (512, 768),
        "text_to_vision.0": (512, 768),
        "att_head.fc1": (256, 512),
        "att_head.fc2": (1, 256),
    }
    chief = released(gates | heads | rest)
    assert sum(value.numel() for value in chief.values()) == 1_185_032
    layer = {f"self_attn.{name}_proj": (32, 32) for name in ("q", "k", "v", "out")} | {
        "ffn.fc1": (128, 32),
        "ffn.fc2": (32, 128),
    }
    layer |= dict.fromkeys(["self_attn.inner_attn_ln", "self_attn_layer_norm", "final_layer_norm"], (32,)) | {
        "ffn.ffn_layernorm": (128,)
    }
    top = {"patch_embed.proj": (32, 1536), "encoder.layer_norm": (32,), "norm": (32,)}
    longnet = released(top | {f"encoder.layers.0.{key}": shape for key, shape in layer.items()})
    cases = [
        (Chief(768, 3), chief | {"organ_embedding": torch.randn(19, 768)}, "organ_embedding", lambda state: state),
        (
            gigapath.GigaPath(1536, 3, 32, 1),
            longnet | {"cls_token": torch.randn(1, 1, 32)},
            "cls_token",
            lambda state: {"model": state},
        ),
    ]
    for net, state, key, wrap in cases:
        torch.save(wrap(state), tmp_path / "weights.pth")
        net.load_released(tmp_path / "weights.pth")
        assert torch.equal(net.state_dict()[key], state.pop(key))
        torch.save(wrap(state), tmp_path / "weights.pth")
        with pytest.raises(InputError, match=f"missing: {key}"):
            net.load_released(tmp_path / "weights.pth")


def test_survival_loss_and_risk():
    hazards = torch.tensor([0.1, 0.2, 0.5, 0.9])
    task, truth = TimeToEvent(), survival([1, 2, 3, 4, 2], [1, 1, 1, 1, 0], np.zeros(5))
    losses = task.objective(truth, np.arange(4), False).loss(hazards.logit().expand(2, -1), np.array([2, 4]))
    assert losses.tolist() == pytest.approx([-math.log(0.9 * 0.8 * 0.5), -math.log(0.9 * 0.8)])
    assert task.read_out(hazards.logit()[None].numpy())[0] == pytest.approx(-(0.9 + 0.72 + 0.36 + 0.036))


def test_abmil_in_pieces_is_abmil(monkeypatch):
    net, tiles, results = build_aggregator("abmil", 8, 3).eval(), 5 * torch.randn(50, 8), []
    monkeypatch.setattr(abmil, "PIECE", 7)
    for limit in (100, 10):
        monkeypatch.setattr(abmil, "WHOLE_UP_TO", limit)
        output = net(tiles)
        results.append((output.logits, output.attention, torch.autograd.grad(output.logits[0], list(net.parameters()))))
    torch.testing.assert_close(*results)
