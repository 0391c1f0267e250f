import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance
from scipy import ndimage

from pulmo_ray.config.pretrain import DinoOptions
from pulmo_ray.dino.corpus import Corpus, batches, compress
from pulmo_ray.dino.head import Head, dino_loss, targets
from pulmo_ray.dino.loop import trouble
from pulmo_ray.dino.order import Order
from pulmo_ray.dino.schedule import rates_at
from pulmo_ray.dino.student import Student
from pulmo_ray.dino.trainer import Trainer
from pulmo_ray.dino.views import Draw, draw, make_views
from pulmo_ray.encoders.catalogue import CATALOGUE
from pulmo_ray.encoders.network import Network, build_backbone, load_network
from pulmo_ray.encoders.resolve import resolve_encoders
from tests.support import section

TILES = np.stack([section()[300 + 90 * n :, 400 + 70 * n :][:224, :224] for n in range(6)])


def trainer_of(tiny, **options):
    options = DinoOptions(**{"steps": 10, "batch": 6, "prototypes": 32, "precision": "fp32"} | options)
    return Trainer(load_network(resolve_encoders([str(tiny)])[0]), options)


def test_virchow2_has_the_papers_number_of_lora_values():
    with torch.device("meta"):
        spec = CATALOGUE["virchow2"]
        student = Student(Network(spec, build_backbone(spec).requires_grad_(False)), 8)
    assert sum(p.numel() for p in student.network.parameters() if p.requires_grad) == 1_966_080


def test_the_loss_is_the_formula_in_float64():
    rng = np.random.default_rng(0)
    student, teacher, centre = rng.uniform(-1, 1, (2, 5, 40)), rng.uniform(-1, 1, (2, 5, 40)), rng.uniform(-1, 1, 40)
    p = np.exp((teacher - centre) / 0.04)
    q = np.exp(student / 0.1)
    p, q = p / p.sum(axis=2, keepdims=True), q / q.sum(axis=2, keepdims=True)
    expected = np.mean([-(p[t] * np.log(q[s])).sum(axis=1).mean() for t, s in [(0, 1), (1, 0)]])
    ours, theirs = (torch.tensor(side).float().flatten(0, 1) for side in (student, teacher))
    assert dino_loss(ours, targets(theirs, torch.tensor(centre).float())).mean().item() == pytest.approx(
        expected, rel=1e-5
    )


def test_the_heads_outputs_are_cosines():
    head, features = Head(8, 5), torch.randn(3, 8)
    expected = torch.cosine_similarity(head.mlp(features)[:, None], head.prototypes[None], dim=2)
    torch.testing.assert_close(head(features), expected)


def test_steps_equal_those_of_two_whole_models_and_leave_the_backbone_alone(tiny):
    trainer = trainer_of(tiny, learning_rate=1e-3)
    frozen = {name: p.clone() for name, p in trainer.student.named_parameters() if not p.requires_grad}
    student, teacher = copy.deepcopy(trainer.student), copy.deepcopy(trainer.student)
    trained = [p for p in student.parameters() if p.requires_grad]
    optimiser = torch.optim.AdamW(
        [
            {"params": [p for p in trained if p.ndim > 1]},
            {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0},
        ]
    )
    centre = torch.zeros(32)
    for step in range(3):
        measured, rates = trainer.measure(trainer.step(step, TILES)), rates_at(step, trainer.options)
        views = make_views(torch.from_numpy(TILES), draw(0, step, range(6)))
        taught = teacher(views)[1].detach()
        loss = dino_loss(student(views)[1], targets(taught, centre)).mean()
        optimiser.zero_grad()
        loss.backward()
        for parameter in trained:
            torch.nn.utils.clip_grad_norm_(parameter, 3)
        student.head.prototypes.grad *= not rates.is_warming
        optimiser.param_groups[0].update(lr=rates.learning_rate, weight_decay=rates.weight_decay)
        optimiser.param_groups[1].update(lr=rates.learning_rate)
        optimiser.step()
        for ours, theirs in zip(teacher.parameters(), student.parameters(), strict=True):
            ours.data = rates.momentum * ours.data + (1 - rates.momentum) * theirs.data
        centre = 0.9 * centre + 0.1 * taught.mean(dim=0)
        assert measured.loss == pytest.approx(loss.item(), rel=1e-4)
    for name, value in teacher.named_parameters():
        if ".lora_" in name:
            assert value.any()
            torch.testing.assert_close(trainer.teacher[name], value, atol=5e-6, rtol=0)
    torch.testing.assert_close(trainer.centre, centre, atol=1e-4, rtol=0)
    assert all(torch.equal(value, trainer.student.get_parameter(name)) for name, value in frozen.items())
    assert not any(name.partition("/")[2] in frozen for name in trainer.state())


def test_mixed_precision_follows_float32(tiny, monkeypatch):
    monkeypatch.setattr("pulmo_ray.base.devices.fast_precisions", lambda device: ["bf16"])
    exact, mixed = trainer_of(tiny), trainer_of(tiny, precision="auto")
    assert mixed.is_bf16 and all(value.dtype == torch.float32 for value in mixed.trained.values())
    for step in range(2):
        assert mixed.measure(mixed.step(step, TILES)).loss == pytest.approx(
            exact.measure(exact.step(step, TILES)).loss, rel=0.02
        )


def test_the_schedule_is_the_papers_at_its_length():
    paper, short = DinoOptions(steps=687_500), DinoOptions(steps=1000)
    assert rates_at(0, paper)[:3] == pytest.approx((1e-6, 0.04, 0.9995))
    assert rates_at(9_999, paper).is_warming and rates_at(10_000, paper).learning_rate == pytest.approx(7.5e-4)
    assert rates_at(687_499, paper)[:2] == pytest.approx((1e-6, 0.4), rel=1e-3)
    assert rates_at(15, short).learning_rate == pytest.approx(7.5e-4) and rates_at(0, short).momentum == 0.99


def one_view(crop=((1, 0, 0), (0, 1, 0)), colour=None, pull=0, sigma=0, inverted=256):
    parts = crop, np.eye(3) if colour is None else colour, pull, sigma, inverted
    return make_views(torch.from_numpy(TILES[:1]), Draw(*(np.array([part] * 2, np.float32) for part in parts)))[
        0
    ].numpy()


def test_each_augmentation_matches_pillow_or_scipy():
    tile, image = TILES[0].astype(float), Image.fromarray(TILES[0])
    np.testing.assert_allclose(one_view(), tile, atol=0.02)
    np.testing.assert_allclose(one_view(crop=((-1, 0, 0), (0, 1, 0))), tile[:, ::-1], atol=0.02)
    corner = np.asarray(image.resize((224, 224), Image.Resampling.BICUBIC, (112, 0, 224, 112)))
    assert np.abs(one_view(crop=((0.5, 0, 0.5), (0, 0.5, -0.5))) - corner).mean() < 1
    assert np.abs(one_view(colour=0.6 * np.eye(3), pull=0.4) - ImageEnhance.Contrast(image).enhance(0.6)).max() < 1.5
    np.testing.assert_allclose(
        one_view(sigma=1.5), ndimage.gaussian_filter(tile, (1.5, 1.5, 0), mode="mirror"), atol=0.05
    )
    assert np.abs(one_view(inverted=127.5) - np.where(tile > 127, 255 - tile, tile)).max() < 0.02


def test_a_view_depends_on_its_place_alone():
    tiles = torch.from_numpy(TILES)
    whole, part = make_views(tiles, draw(3, 7, range(6))), make_views(tiles[4:5], draw(3, 7, [4]))
    torch.testing.assert_close(whole[[4, 10]], part, atol=1e-3, rtol=0)
    assert len({row.tobytes() for step in (7, 8) for row in draw(3, step, range(6)).crop}) == 24
    many = draw(0, 0, range(1000))
    assert (many.sigma[:1000] > 0).all() and 60 < (many.sigma[1000:] > 0).sum() < 140
    assert (np.abs(many.crop).sum(axis=2) <= 1 + 1e-6).all(), "every crop lies within its tile"


@given(st.integers(2, 9), st.sampled_from([1, 5, 1280]), st.integers(0, 20))
def test_an_epoch_shows_every_tile(batch, multiple, extra):
    order = Order(tiles := batch * multiple + extra, batch, seed=1)
    windows = math.ceil((tiles + order.run) / batch / order.window)
    seen = np.concatenate([order.lane(window, position) for window in range(windows) for position in range(batch)])
    assert set(seen) == set(range(tiles)) and order.run == (8 if multiple == 1280 else 1)


@pytest.mark.parametrize("tiles", [40, 2600])
def test_batches_depend_on_the_step_and_position_alone(tmp_path, tiles):
    colours = [(n % 50 * 5, n // 50 * 4, 0) for n in range(tiles)]
    jpegs, shards = [compress(np.full((8, 8, 3), colour, np.uint8)) for colour in colours], {}
    for number, part in enumerate([jpegs[:13], jpegs[13:]]):
        (path := tmp_path / f"{number}.jpegs").write_bytes(b"".join(part))
        shards[str(path)] = np.array(list(map(len, part)))
    corpus, order = Corpus.of(shards), Order(tiles, 2, seed=0)
    whole = np.stack(list(batches(corpus, order, [0, 1], range(70))))
    np.testing.assert_array_equal(np.stack(list(batches(corpus, order, [1], range(61, 70)))), whole[61:, 1:])
    expected = [colours[order.lane(step // order.window, 1)[step % order.window]] for step in range(70)]
    np.testing.assert_allclose(whole[:, 1, 0, 0], expected, atol=2)


def test_collapse_and_divergence_are_named():
    good = {"loss": 9.0, "spread": 0.4, "effective_rank": 30.0, "information": 0.2}
    assert trouble([good] * 20) is None and trouble([good, *[good | {"spread": 0.0}] * 7]) is None
    assert "not finite" in trouble([good, good | {"loss": math.nan}])
    for name, words in [("spread", "one point"), ("effective_rank", "few directions"), ("information", "one target")]:
        assert words in trouble([good, *[good | {name: 0.0}] * 8])
