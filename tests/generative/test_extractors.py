"""The extractors that wrap other libraries. tests/peers runs `GanMetricsInception` itself."""

import re
import runpy
import sys

import numpy as np
import pytest
from PIL import Image

import dualutils as du
from dualutils.generative import DINOv2, GanMetricsInception
from generative.material import write_folder
from support.processes import ROOT
from support.runner import assert_close


@pytest.fixture(scope="module")
def dinov2():
    return DINOv2()


@pytest.fixture(scope="module")
def photos():
    from sklearn.datasets import load_sample_images

    china, flower = load_sample_images().images
    return [china, flower[100:250, 200:400]]


@pytest.fixture(scope="module")
def features(dinov2, photos):
    return np.concatenate([dinov2(photo[None]) for photo in photos])


@pytest.mark.download("facebook/dinov2-small")
def test_dinov2_agrees_with_transformers_on_images_that_pillow_resized(photos, features):
    import torch
    from transformers import AutoModel

    resized = [Image.fromarray(x).resize((224, 224), Image.Resampling.BICUBIC) for x in photos]
    pixels = (np.stack(resized) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    with torch.no_grad():
        model = AutoModel.from_pretrained("facebook/dinov2-small")
        tokens = model(torch.tensor(pixels).permute(0, 3, 1, 2).float()).last_hidden_state
    expected = tokens[:, 0].numpy()
    # Pillow rounds to 8 bits after each of its two passes; that is all the difference.
    errors = np.linalg.norm(features - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 0.03


@pytest.mark.download("facebook/dinov2-small")
def test_dinov2_answers_on_the_images_backend(eager, dinov2, photos, features):
    eager.check(dinov2(eager.array(photos[1].transpose(2, 0, 1)[None])), features[1:], atol=1e-4)


@pytest.mark.download("facebook/dinov2-small")
def test_dinov2_on_grey_and_empty_batches(dinov2, photos):
    grey = photos[1][None, ..., :1]
    assert_close(dinov2(grey), dinov2(grey.repeat(3, axis=-1)), atol=1e-4)
    assert dinov2(grey[:0]).shape == (0, 384)


@pytest.mark.filterwarnings("ignore:2 samples")
@pytest.mark.download("facebook/dinov2-small")
def test_dinov2_on_a_folder_of_mixed_sizes(dinov2, photos, features, tmp_path):
    result = du.generative.statistics(write_folder(tmp_path, photos), extractor=dinov2)
    assert_close(result.mu, features.mean(axis=0), atol=1e-4)
    # Saved statistics hold this string, so no release may spell it differently.
    assert result.protocol == "dinov2/weights=ab1d96d0/resize=bicubic-antialias-224"


def test_other_models_and_incomplete_ones_are_refused(tmp_path):
    from transformers import Dinov2Config, Dinov2Model, ViTConfig, ViTModel

    small = {"hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    ViTModel(ViTConfig(intermediate_size=4, **small)).save_pretrained(tmp_path / "vit")
    with pytest.raises(ValueError, match=r"model must be a DINOv2, but .* is a vit"):
        DINOv2(tmp_path / "vit")
    Dinov2Model(Dinov2Config(**small)).save_pretrained(tmp_path / "cut")
    Dinov2Config(**small | {"num_hidden_layers": 2}).save_pretrained(tmp_path / "cut")
    with pytest.raises(ValueError, match=r"cut lacks \d+ weights"):
        DINOv2(tmp_path / "cut")


@pytest.mark.parametrize(
    ("extractor", "module", "extra"),
    [
        (DINOv2, "transformers", "dinov2"),
        (GanMetricsInception, "pytorch_gan_metrics.inception", "gan-metrics"),
    ],
)
def test_a_missing_library_names_its_extra(monkeypatch, extractor, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=re.escape(f"dualutils[{extra}]")):
        extractor()


@pytest.mark.filterwarnings("ignore:6 samples")
@pytest.mark.slow
def test_the_example(tmp_path, monkeypatch, capsys):
    arguments = ["--samples", "6", "--batch-size", "6", "--noise", "0", "0.5", "--output", tmp_path]
    monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / "score_images.py"), run_name="__main__")
    clean, noisy = map(float, re.findall(r"distance +([\d.]+)", capsys.readouterr().out))
    assert 0 < clean < noisy
    assert Image.open(tmp_path / "samples.png").size == (8 * 96, 2 * 96)


@pytest.mark.gpu
@pytest.mark.download("facebook/dinov2-small")
def test_dinov2_on_cuda(dinov2, photos):
    import torch

    image = torch.tensor(photos[1][None])
    on_cuda = dinov2(image.cuda())
    assert on_cuda.is_cuda
    assert_close(on_cuda, dinov2(image), atol=1e-3)
