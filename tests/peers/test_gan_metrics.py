"""Our features, FID and Inception Score against pytorch-gan-metrics' own, on the same weights."""

import numpy as np
import pytest
import pytorch_gan_metrics
import torch
from pytorch_gan_metrics import core, inception, utils

import dualutils as du
from dualutils._cli.main import main
from dualutils.generative import GanMetricsInception, Inception
from generative.material import generated_weights, random_images, write_folder
from support.runner import assert_close

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:.* samples give a singular covariance")


@pytest.fixture(scope="module", autouse=True)
def weights(tmp_path_factory):
    """Both libraries read one local file, and neither can reach the published one."""
    folder = tmp_path_factory.mktemp("weights")
    tensors = {name: torch.tensor(x) for name, x in generated_weights().items()}
    # As generated, the classifier gives every image nearly the same probabilities and a score of 1.
    features = Inception(tensors)(varied_images(8, 32, 32)).features
    mean = torch.tensor(features.mean(axis=0) / np.linalg.norm(features.mean(axis=0)))
    tensors["fc.weight"] = 8 * (
        tensors["fc.weight"] - torch.outer(tensors["fc.weight"] @ mean, mean)
    )
    torch.save(tensors, folder / "generated.pth")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inception, "FID_WEIGHTS_URL", (folder / "generated.pth").as_uri())
        patch.setenv("TORCH_HOME", str(folder))
        patch.setenv("DUALUTILS_CACHE", str(folder))
        patch.setenv("DUALUTILS_INCEPTION_WEIGHTS", str(folder / "generated.pth"))
        yield


def varied_images(count, height, width, seed=0):
    """NCHW noise, each image with its own brightness and contrast in each colour."""
    low, high = np.random.RandomState(seed).rand(2, count, 3, 1, 1)
    noise = random_images(count, 3, height, width, seed=seed)
    return (255 * low + noise * (high - low)).astype(np.uint8)


@pytest.mark.parametrize("size", [(32, 32), (299, 299), (200, 512)])
def test_features_and_probabilities(size):
    images = torch.tensor(varied_images(3, *size))
    features, probabilities = core.get_inception_feature(images / 255, [2048, 1008], device=CPU)
    for extractor in (Inception(), GanMetricsInception()):
        outputs = extractor(images)
        assert_close(outputs.features, features, rtol=1e-3, atol=1e-4)
        assert_close(outputs.probabilities, probabilities, rtol=1e-3, atol=0)


def test_both_networks_have_one_protocol_and_agree_on_mixed_sizes(tmp_path):
    images = [varied_images(1, side, 40, seed=side)[0].transpose(1, 2, 0) for side in (30, 320, 50)]
    folder = write_folder(tmp_path, images)
    ours, theirs = (
        du.generative.statistics(folder, extractor=network())
        for network in (Inception, GanMetricsInception)
    )
    assert ours.protocol == theirs.protocol
    assert_close((ours.mu, ours.sigma), (theirs.mu, theirs.sigma), rtol=1e-3, atol=1e-4)
    assert main(["stats", str(folder), str(tmp_path / "s.npz"), "--extractor", "gan-metrics"]) == 0
    assert_close(du.generative.load_statistics(tmp_path / "s.npz").mu, theirs.mu)


# The peer takes the square root of a singular matrix, and SciPy warns.
@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning", "ignore::DeprecationWarning")
def test_fid_and_inception_score_through_each_others_files(tmp_path, monkeypatch):
    real, fake = varied_images(30, 32, 32), varied_images(40, 32, 32, seed=1) // 2
    folder = write_folder(tmp_path / "real", real.transpose(0, 2, 3, 1))
    # The peer's statistics command offers no way to choose the CPU.
    on_cpu = lambda *a, **k: core.get_inception_feature(*a, **k, device=CPU)  # noqa: E731
    with monkeypatch.context() as patch:
        patch.setattr(utils, "get_inception_feature", on_cpu)
        utils.calc_and_save_stats(str(folder), str(tmp_path / "theirs.npz"), num_workers=0)
    assert main(["stats", str(folder), str(tmp_path / "ours.npz")]) == 0

    result = du.generative.evaluate(
        lambda indices, _: fake[indices], tmp_path / "theirs.npz", num_samples=40, batch_size=16
    )
    # The peer splits consecutive samples, so it gets them in the order of our shuffle.
    shuffled = fake[np.argsort(np.random.RandomState(0).permutation(40))]
    (score, std), fid = pytorch_gan_metrics.get_inception_score_and_fid(
        torch.tensor(shuffled) / 255, str(tmp_path / "ours.npz"), device=CPU
    )
    print(f"ours: {result}\ntheirs: fid={fid}, inception_score={score}, std={std}")
    assert score > 1.1
    assert result.fid == pytest.approx(fid, rel=1e-4)
    assert result.inception_score == pytest.approx(score, rel=1e-4)
    assert result.inception_score_std == pytest.approx(std, rel=1e-3)
