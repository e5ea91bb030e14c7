import copy
import json

import numpy as np
import pytest

import dualutils as du
from dualutils.generative import Inception, evaluate
from dualutils.generative._networks import _inception, _inception_layers, _vision
from generative.material import float32_precision, generated_weights, random_images, write_folder
from support.processes import run_python
from support.reference import REFERENCE, reference_cases
from support.runner import assert_close
from support.versions import needs_explicit_meshes, needs_fp32_precision

pytestmark = pytest.mark.slow

TOLERANCE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture
def on_torch(monkeypatch):
    """Run host images on torch, which need not compile for each new shape."""
    monkeypatch.setattr(_vision, "_framework_for_host_data", lambda: "torch")


def assert_as_recorded(outputs, expected):
    assert_close(outputs.features, np.array(expected["features"]), **TOLERANCE)
    # A probability is about 1e-3, so it is held to the relative tolerance alone.
    assert_close(outputs.probabilities, np.array(expected["probabilities"]), rtol=1e-3, atol=0)


@reference_cases("generative", "Inception")
def test_reference(eager, inception, inputs, expected):
    image = random_images(*inputs["image_shape"], seed=inputs["image_seed"])
    outputs = inception(eager.array(image))
    for name, output in outputs._asdict().items():
        eager.check(output, expected[name], **TOLERANCE)
    assert_as_recorded(outputs, expected)


@reference_cases("generative", "Inception")
def test_host_images_run_on_the_default_backend(inception, inputs, expected):
    import jax

    image = random_images(*inputs["image_shape"], seed=inputs["image_seed"])
    with du.use_backend("jax"):
        outputs = inception(image.transpose(0, 2, 3, 1))
    assert isinstance(outputs.features, jax.Array)
    assert_as_recorded(outputs, expected)


@needs_explicit_meshes
@reference_cases("generative", "Inception")
def test_under_jit_on_an_explicit_mesh(inputs, expected):
    import jax

    from support import meshes

    image = random_images(*inputs["image_shape"], seed=inputs["image_seed"])
    images = np.concatenate([255 - image, image, image // 2, image // 3])
    # A new instance, so that its weights are first placed while tracing.
    network = Inception(generated_weights())
    outputs = meshes.run_sharded("explicit", lambda _, x: network(x), (), images, per_sample=True)
    assert_as_recorded(jax.tree.map(lambda x: np.asarray(x)[1:2], outputs), expected)
    assert not any(
        isinstance(x, jax.core.Tracer) for x in jax.tree.leaves([*network._placed.values()])
    )


@needs_fp32_precision
@reference_cases("generative", "Inception")
def test_autocast_and_reduced_precision_are_switched_off(inception, inputs, expected):
    import torch

    image = torch.tensor(random_images(*inputs["image_shape"], seed=inputs["image_seed"]))
    convolutions = torch.backends.mkldnn.conv
    with float32_precision(convolutions, "bf16"), torch.autocast("cpu", torch.bfloat16):
        assert_as_recorded(inception(image), expected)
        assert convolutions.fp32_precision == "bf16"


@needs_fp32_precision
def test_precision_switches_that_were_never_set_still_follow_their_parents():
    # In a new process, since a switch that has been set cannot be unset.
    script = """
import torch
from dualutils_torch.vision import full_precision

b = torch.backends
switches = [b, b.cudnn, b.cudnn.conv, b.cuda.matmul, b.mkldnn.conv, b.mkldnn.matmul]

def under_each_root():
    seen = []
    for root in ("ieee", "tf32", "none"):
        b.fp32_precision = root
        seen.append([switch.fp32_precision for switch in switches])
    return seen

for matmul in ("none", "tf32"):
    b.cuda.matmul.fp32_precision = matmul
    before = under_each_root()
    for root in ("none", "tf32"):
        b.fp32_precision = root
        with full_precision(torch.device("cuda")), full_precision(torch.device("cpu")):
            assert {switch.fp32_precision for switch in switches} == {"ieee"}
        assert b.fp32_precision == root
        assert under_each_root() == before
b.fp32_precision = "ieee"
print(b.cudnn.conv.fp32_precision == before[0][2])
"""
    assert run_python("-c", script, imported="torch") == "True\n"


def test_host_images_run_on_the_framework_that_the_program_uses():
    script = """
import jax, numpy as np, torch
import dualutils as du
from dualutils.generative._networks._vision import onto_framework

def report():
    print(onto_framework(np.zeros((1, 4, 4, 3), np.uint8), None)[0].name)

report()
jax.numpy.zeros(1)
report()
with du.use_backend("torch"):
    report()
"""
    assert run_python("-c", script, imported="torch jax").split() == ["torch", "jax", "torch"]


@pytest.mark.filterwarnings("ignore:6 samples")
@pytest.mark.usefixtures("on_torch")
def test_every_score_from_an_archive_in_one_pass(inception, tmp_path):
    real, fake = random_images(2, 6, 3, 8, 8)
    np.save(tmp_path / "real.npy", real)
    settings = {"num_samples": 6, "batch_size": 6, "kid": True, "prdc": True, "prdc_k": 2}
    result = evaluate(lambda i, _: fake[i], tmp_path / "real.npy", extractor=inception, **settings)
    features = [inception(images).features for images in (real, fake)]
    assert result.kid == pytest.approx(du.generative.kernel_distance(*features), rel=1e-3)
    assert result.prdc == du.generative.prdc(*features, k=2)


@pytest.mark.parametrize("size", [(1, 1), (7, 299), (299, 299), (640, 40), (300, 517)])
def test_resizing_agrees_with_torch(eager, size):
    import torch

    images = random_images(2, *size, 3)
    pixels = torch.tensor(images).permute(0, 3, 1, 2).double()
    expected = torch.nn.functional.interpolate(pixels, 299, mode="bilinear").permute(0, 2, 3, 1)
    resized = _inception._resize(du._core.backends.load_backend(eager.backend), eager.array(images))
    eager.check(resized, expected.numpy(), rtol=0, atol=1e-4)


@pytest.mark.usefixtures("on_torch")
def test_grey_is_three_equal_channels_and_images_are_independent(inception):
    grey = random_images(5, 9, 12, 1)
    together = inception(grey).features
    assert_close(together[4:], inception(grey[4:].repeat(3, axis=-1)).features)
    assert np.abs(together[0] - together[4]).max() > 1e-2


@pytest.mark.usefixtures("on_torch")
def test_an_empty_batch(inception):
    outputs = inception(random_images(0, 8, 8, 3))
    assert [x.shape for x in outputs] == [(0, 2048), (0, 1008)]


@pytest.mark.filterwarnings("ignore:3 samples")
@pytest.mark.usefixtures("on_torch")
def test_a_folder_of_mixed_sizes_gives_each_image_its_own_features(inception, tmp_path):
    images = [random_images(*size, 3) for size in [(20, 30), (310, 320), (20, 30)]]
    images[2] //= 2
    result = du.generative.statistics(write_folder(tmp_path, images), extractor=inception)
    features = np.concatenate([inception(image[None]).features for image in images])
    assert_close([result.mu, result.sigma], [features.mean(axis=0), np.cov(features.T)])
    assert (result.count, result.protocol) == (3, inception.protocol)


@pytest.mark.parametrize(("size", "padding", "height"), [(3, 0, 9), (3, 1, 8), (5, 2, 10)])
def test_jax_convolves_as_torch_does_in_float64(size, padding, height):
    import jax
    import torch

    from dualutils_jax import vision

    random = np.random.RandomState(0)
    x, weight, bias = (
        np.float32(random.randn(*s)) for s in [(2, height, 6, 4), (5, 4, size, size), (5,)]
    )
    filters = vision.pack_filter(weight)
    found = jax.jit(lambda x: vision.convolve(x, filters, bias, 1, (padding, padding)))(x)
    tensors = [torch.tensor(z).double() for z in (x.transpose(0, 3, 1, 2), weight, bias)]
    assert_close(found, torch.conv2d(*tensors, 1, padding).permute(0, 2, 3, 1), atol=1e-4)


def test_a_pickled_network_packs_its_weights_again(inception):
    import torch

    image = torch.tensor(random_images(1, 3, 8, 8))
    expected, restored = inception(image), copy.copy(inception)
    assert (len(restored._placed), restored.protocol) == (0, inception.protocol)
    assert_close(restored(image), expected, rtol=0, atol=0)


def test_the_table_has_the_shapes_of_the_standard_file():
    shapes = json.loads((REFERENCE / "inception_shapes.json").read_text())
    del shapes["fc.bias"]
    assert _inception_layers.weight_shapes() == {name: tuple(s) for name, s in shapes.items()}


def test_the_protocol_is_stable_and_tells_weights_apart(inception):
    # Saved statistics hold this string, so no release may spell it differently.
    assert inception.protocol == "inception-v3/weights=6a603816/resize=bilinear-299"
    name = "Mixed_6c.branch1x1.bn.bias"
    tuned = Inception({**generated_weights(), name: generated_weights()[name] * 1.001})
    assert tuned.protocol != inception.protocol


@pytest.mark.parametrize(
    ("images", "error", "message"),
    [
        (np.zeros((1, 3, 8, 8), np.float32), TypeError, "must be uint8, got float32.*to_uint8"),
        (None, TypeError, "must be uint8, got None"),
        (random_images(3, 8, 8), ValueError, r"got shape \(3, 8, 8\)"),
        (random_images(1, 3, 8, 3), ValueError, "pass layout="),
    ],
)
def test_bad_images(inception, images, error, message):
    with pytest.raises(error, match=message):
        inception(images)


@pytest.mark.gpu
@reference_cases("generative", "Inception")
def test_on_cuda(inception, inputs, expected):
    import torch

    image = random_images(*inputs["image_shape"], seed=inputs["image_seed"])
    outputs = inception(torch.tensor(image).cuda())
    assert outputs.features.is_cuda
    assert_as_recorded(outputs, expected)
    assert_as_recorded(inception(image), expected)
