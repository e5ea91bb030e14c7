import copy
import logging
from argparse import Namespace

import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
import torch
from PIL import Image
from torch import nn

import dualutils as du
from dualutils.compat import get as utils


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)
        self.calls = []

    def forward(self, z, c):
        self.calls.append((z, c, self.training, torch.is_grad_enabled()))
        return self.norm(self.mix(z)).tanh()


class StandInInception:
    """The channels' means as features."""

    protocol = "means"

    def __call__(self, images, layout):
        assert (images.dtype, layout) == (np.uint8, "NCHW")
        features = images.mean(axis=(2, 3))
        return du.generative.InceptionOutput(features, scipy.special.softmax(features / 50, 1))


def make_args(**settings):
    defaults = {"input_size": 4, "num_classes": 5, "eval_samples": 10, "eval_batch_size": 4}
    return Namespace(**defaults | settings)


def test_a_training_script(tmp_path):
    torch.manual_seed(0)
    args, model = make_args(), Generator()
    du.monitor.get_logger()  # The library's own logger must not swallow the script's lines.
    utils.create_logger(tmp_path)
    logger = utils.create_logger(tmp_path)
    ema = copy.deepcopy(model)
    utils.requires_grad(ema, False)
    opt = torch.optim.Adam(model.parameters(), lr=0.1)
    compiled = torch.compile(model, backend="eager")
    utils.update_ema(ema, compiled, decay=0)
    expected = model.mix.weight.detach().clone()
    for step in range(3):
        opt.zero_grad()
        (model(torch.randn(8, 3, 4, 4), None) - 0.5).square().mean().backward()
        opt.step()
        utils.update_ema(ema, compiled, decay=0.75)
        expected = 0.75 * expected + 0.25 * model.mix.weight.detach()
        logger.info("step %d", step)
    logging.getLogger("elsewhere").info("done")
    utils.save_ckpt(args, compiled, ema, opt, tmp_path / "last.pt")

    torch.testing.assert_close(ema.mix.weight, expected)
    assert not ema.mix.weight.requires_grad
    assert ema.norm.num_batches_tracked == 0
    lines = (tmp_path / "log.txt").read_text().splitlines()
    assert [line.split("] ")[1] for line in lines] == ["step 0", "step 1", "step 2", "done"]
    saved = torch.load(tmp_path / "last.pt", weights_only=False)
    assert (list(saved), saved["args"]) == (["args", "model", "ema", "opt"], args)
    torch.testing.assert_close(saved["model"], model.state_dict())
    torch.testing.assert_close(saved["ema"], ema.state_dict())
    opt.load_state_dict(saved["opt"])


def test_an_earlier_console_handler_repeats_no_line(capsys):
    logging.getLogger().addHandler(earlier := logging.StreamHandler())
    try:
        utils.create_logger().info("once")
    finally:
        logging.getLogger().removeHandler(earlier)
    assert capsys.readouterr().err.count("once") == 1


def tied(value, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)).to(dtype)
    model[1].weight = nn.init.constant_(model[0].weight, value)
    return model


def test_tied_weights_move_once_even_in_a_compiled_block():
    ema, model = tied(0.0), tied(1.0)
    model[0] = torch.compile(model[0], backend="eager")
    utils.update_ema(ema, model, 0.9)
    assert ema[1].weight.item() == pytest.approx(0.1)


def test_a_float32_average_follows_a_bfloat16_model(recwarn):
    ema, model = tied(1.0), tied(2.0, torch.bfloat16)
    for _ in range(2000):
        utils.update_ema(ema, model)
    assert ema[0].weight.item() == pytest.approx(1.18128, abs=1e-4)
    assert len(recwarn) == 0


@pytest.mark.parametrize(
    ("dtype", "decay", "target"), [(torch.bfloat16, 0.9999, 2), (torch.float32, 0.999999, 1.02)]
)
def test_a_coarse_average_moves_and_can_be_overwritten(dtype, decay, target):
    ema, model = tied(1.0, dtype), tied(target, dtype)
    for _ in range(3000):
        utils.update_ema(ema, model, decay)
    expected = target + (1 - target) * decay**3000
    assert ema[0].weight.item() == pytest.approx(expected, abs=torch.finfo(dtype).eps)
    ema.load_state_dict(tied(5.0, dtype).state_dict())
    utils.update_ema(ema, model, decay)
    assert ema[0].weight.item() == pytest.approx(5)


def test_models_that_do_not_match_are_named():
    with pytest.raises(ValueError, match=r"0\.weight"):
        utils.update_ema(tied(0.0), Generator())


def test_sample_image(tmp_path):
    model = Generator()
    utils.sample_image(make_args(), model, "cpu", tmp_path / "grid.png", cond=True)
    ((z, c, training, with_gradients),) = model.calls
    assert (z.shape, c.shape, set(c.tolist())) == ((256, 3, 4, 4), (256,), set(range(5)))
    assert (training, with_gradients, model.training) == (False, False, False)
    second_row_third = (model(z, c)[18] * 127.5 + 128).clip(0, 255).byte().permute(1, 2, 0)
    grid = np.asarray(Image.open(tmp_path / "grid.png"))
    assert grid.shape == (64, 64, 3)
    np.testing.assert_array_equal(grid[4:8, 8:12], second_row_third)


def test_sample_fid_differs_by_rank_and_repeats_by_seed():
    model = Generator()

    def sample(rank):
        torch.manual_seed(0)
        return utils.sample_fid(make_args(), model, "cpu", rank, set_train=True)

    first = sample(0)
    assert [(len(z), c) for z, c, *_ in model.calls] == [(4, None), (4, None), (2, None)]
    assert (first.shape, model.training) == ((10, 3, 4, 4), True)
    assert torch.equal(sample(1), sample(1))
    assert len(torch.cat([first, sample(1), sample(2)]).unique(dim=0)) == 30


@pytest.mark.parametrize("rank", [0, 1])
def test_sample_fid_leaves_the_generator_where_drawing_the_noise_would(rank):
    model = Generator()
    torch.manual_seed(0)
    for size in (4, 4, 2):
        torch.randn(size, 3, 4, 4), torch.randint(0, 5, (size,))
    expected = torch.get_rng_state()
    torch.manual_seed(0)
    utils.sample_fid(make_args(), model, "cpu", rank, cond=True)
    assert torch.equal(torch.get_rng_state(), expected)


def test_num_to_groups():
    assert [utils.num_to_groups(n, 4) for n in (0, 3, 8, 10)] == [[], [3], [4, 4], [4, 4, 2]]
    with pytest.raises(ValueError, match="divisor"):
        utils.num_to_groups(10, 0)


def test_compute_fid_is(eager, tmp_path, monkeypatch):
    monkeypatch.setattr(du.generative, "Inception", StandInInception)
    images = np.random.default_rng(0).normal(size=(130, 3, 3, 3)).astype(np.float32)
    args = make_args(stat_path=tmp_path / "real.npz")
    np.savez(args.stat_path, mu=np.full(3, 120.0), sigma=400 * np.eye(3))
    fid, score = utils.compute_fid_is(args, [eager.array(images[:70]), eager.array(images[70:])], 1)

    pixels = np.clip(images * 127.5 + 128, 0, 255).astype(np.uint8)
    features, probabilities = StandInInception()(pixels, "NCHW")
    sigma = np.cov(features.T)
    spread = np.trace(sigma + 400 * np.eye(3) - 2 * scipy.linalg.sqrtm(400 * sigma))
    assert fid == pytest.approx(np.sum((features.mean(0) - 120) ** 2) + spread)
    splits = np.split(probabilities, 10)
    divergences = [scipy.stats.entropy(p, p.mean(0), axis=1).mean() for p in splits]
    assert score == pytest.approx(np.exp(divergences).mean())


def test_compute_fid_is_of_images_in_class_order(tmp_path, monkeypatch):
    monkeypatch.setattr(du.generative, "Inception", StandInInception)
    images = (2 * np.eye(3) - 1).repeat(300, axis=0)[..., None, None] * np.ones((2, 2))
    args = make_args(stat_path=tmp_path / "real.npz")
    np.savez(args.stat_path, mu=np.zeros(3), sigma=np.eye(3))
    _, probabilities = StandInInception()(du.generative.to_uint8(images), "NCHW")
    whole = np.exp(scipy.stats.entropy(probabilities, probabilities.mean(0), axis=1).mean())
    assert whole > 2
    assert utils.compute_fid_is(args, [images], 1)[1] == pytest.approx(whole, rel=0.02)


def test_compute_fid_is_refuses_nan_pixels(eager, tmp_path, monkeypatch):
    monkeypatch.setattr(du.generative, "Inception", StandInInception)
    args = make_args(stat_path=tmp_path / "real.npz")
    np.savez(args.stat_path, mu=np.zeros(3), sigma=np.eye(3))
    with pytest.raises(ValueError, match="NaN"):
        utils.compute_fid_is(args, [eager.array(np.full((10, 3, 4, 4), np.nan))], 1)


def test_compute_fid_is_refuses_statistics_of_another_extractor(tmp_path, monkeypatch):
    monkeypatch.setattr(du.generative, "Inception", StandInInception)
    args = make_args(stat_path=tmp_path / "real.npz")
    np.savez(args.stat_path, mu=np.zeros(3), sigma=np.eye(3), protocol="other")
    with pytest.raises(ValueError, match=r"real\.npz has protocol 'other'"):
        utils.compute_fid_is(args, [torch.zeros(10, 3, 4, 4)], 1)
