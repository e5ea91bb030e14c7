import dataclasses
import pickle
import tracemalloc
from functools import partial

import numpy as np
import pytest

import dualutils as du
from dualutils.generative import (
    Evaluation,
    Statistics,
    evaluate,
    frechet_distance,
    inception_score,
    kernel_distance,
    prdc,
    save_statistics,
    statistics,
)
from generative.material import colours, frechet_by_sqrtm, moments_of, random_images, write_folder
from support.runner import assert_close

REAL, FAKE = random_images(40, 4, 4, 3, seed=1), random_images(1100, 4, 4, 3, seed=2) // 2
REAL_MOMENTS = moments_of(colours(REAL)[0])


def score(sample, reference=REAL_MOMENTS, **settings):
    defaults = {"num_samples": 23, "batch_size": 5, "extractor": colours, "progress": False}
    return evaluate(sample, reference, **defaults | settings)


def fake(indices, seed):
    return FAKE[indices]


def expected_fid(count):
    return pytest.approx(frechet_by_sqrtm(colours(REAL)[0], colours(FAKE[:count])[0]), rel=1e-9)


@pytest.mark.parametrize(("count", "batch_size"), [(4, 50), (10, 5), (23, 5), (23, 1), (1100, 64)])
def test_any_number_of_samples(eager, count, batch_size):
    asked = []

    def sample(indices, seed):
        asked.append(indices)
        return eager.array(FAKE[indices])

    with du.use_backend(eager.backend):
        result = score(sample, num_samples=count, batch_size=batch_size)
    assert result.fid == expected_fid(count)
    assert {(type(x), x.dtype.name, len(x)) for x in asked} == {(np.ndarray, "int64", batch_size)}
    assert np.concatenate(asked).tolist() == [i % count for i in range(len(asked) * batch_size)]
    expected = inception_score(colours(FAKE[:count])[1], min(count, 10))
    assert (result.inception_score, result.inception_score_std) == pytest.approx(expected)


def test_class_sorted_samples_score_as_shuffled_ones_do():
    def one_hot(images):
        return colours(images)[0], np.eye(10)[images[:, 0, 0, 0]]

    def by_class(indices, seed):
        return np.broadcast_to(np.uint8(indices // 200)[:, None, None, None], (50, 2, 2, 3))

    result = score(by_class, extractor=one_hot, num_samples=2000, batch_size=50)
    assert 9.5 < result.inception_score <= 10


@pytest.mark.parametrize("value_range", [(-1, 1), (0, 1)])
def test_floats_score_as_their_pixels(eager, value_range):
    low, high = value_range
    result = score(
        lambda i, _: eager.array(low + FAKE[i] / 255 * (high - low)), value_range=value_range
    )
    assert result.fid == expected_fid(23)


def test_a_little_overshoot_is_clipped(eager):
    def sample(indices, seed):
        images = np.full((5, 8, 8, 3), 1.2)
        images[0, 0, 0, 0] = 40.0
        return eager.array(images)

    assert score(sample, ([255] * 3, np.zeros((3, 3))), value_range=(-1, 1)).fid == 0


def test_a_weak_generator_s_overshoot_can_be_clipped(eager):
    wild = 3 * np.random.RandomState(0).randn(25, 4, 4, 3)
    expected = score(lambda i, _: eager.array(wild[i].clip(-1, 1)), value_range=(-1, 1))
    with pytest.raises(ValueError, match="pass clip=True"):
        score(lambda i, _: eager.array(wild[i]), value_range=(-1, 1))
    assert score(lambda i, _: eager.array(wild[i]), value_range=(-1, 1), clip=True) == expected
    clipped = statistics(eager.array(wild), extractor=colours, value_range=(-1, 1), clip=True)
    assert_close(clipped.mu, colours(du.generative.to_uint8(wild))[0].mean(axis=0))


@pytest.mark.parametrize("shape", [(2,), (5, 3), (4, 2, 2)], ids=["vectors", "points", "latents"])
def test_samples_of_any_shape_reach_your_own_extractor_as_they_are(eager, tmp_path, shape):
    real, generated = np.float32(9 * np.random.RandomState(0).randn(2, 40, *shape))

    def first_two(batch):
        assert isinstance(batch, type(eager.array(0)))
        return batch.reshape(len(batch), -1)[:, :2]

    np.save(tmp_path / "real.npy", real)
    loader = [(eager.array(x), None) for x in np.split(real, [30, 33])]
    references = [statistics(x, extractor=first_two) for x in (eager.array(real), loader)]
    expected = frechet_by_sqrtm(*(np.float64(x).reshape(40, -1)[:, :2] for x in (real, generated)))
    for reference in [*references, eager.array(real), tmp_path / "real.npy"]:
        settings = {"extractor": first_two, "num_samples": 40}
        result = score(lambda i, _: eager.array(generated[i]), reference, **settings)
        assert result.fid == pytest.approx(expected, rel=1e-9)


def test_a_value_range_makes_pixels_of_any_shape():
    rgba = random_images(6, 4, 2, 2)
    result = statistics(rgba / 255, extractor=lambda x: x[:, :, 0, 0], value_range=(0, 1))
    assert_close(result.mu, rgba[:, :, 0, 0].mean(axis=0))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.slow
def test_kid_and_prdc_come_from_the_same_pass(eager, tmp_path, dtype):
    seen = []

    def extractor(images):
        seen.append(len(images))
        return (100 + colours(images)[0] / 7).astype(dtype)

    generated = random_images(23, 4, 4, 3, seed=3)
    features = [extractor(x) for x in (REAL, generated)]
    folder, _ = write_folder(tmp_path, REAL), seen.clear()
    run = partial(score, lambda i, _: eager.array(generated[i]), folder, extractor=extractor)
    with du.use_backend(eager.backend):
        result = run(kid=True, prdc=True, prdc_k=3)
    assert sum(seen) == 40 + 25
    tolerance = 1e-12 if dtype == "float64" else 1e-4
    assert result.kid == pytest.approx(kernel_distance(*features), rel=tolerance)
    assert result.prdc == prdc(*features, k=3)
    assert (isinstance(result, Evaluation), result.fid) == (True, run().fid)
    assert (run(kid=True).prdc, run(prdc=True).kid) == (None, None)
    assert pickle.loads(pickle.dumps(result)) == result


def test_a_plain_result_keeps_its_four_fields():
    result = score(fake)
    assert result == Evaluation(*dataclasses.astuple(result))
    assert (len(dataclasses.asdict(result)), result.kid, result.prdc) == (4, None, None)


@pytest.mark.parametrize(
    ("reference", "settings", "message"),
    [
        (REAL_MOMENTS, {"kid": True}, "reference holds only statistics"),
        (REAL[:5], {"prdc": True}, "more than k=5 samples, but reference has 5"),
        (REAL, {"prdc": True, "num_samples": 4}, "but num_samples has 4"),
        (REAL / 255, {"value_range": (0, 1)}, "stored images must be uint8"),
        (REAL[:, 0, 0], {"extractor": None}, "reference must be a batch in NCHW or NHWC"),
    ],
)
def test_an_unfit_reference_is_found_before_any_sampling(reference, settings, message):
    with pytest.raises(ValueError, match=message):
        score(lambda *_: pytest.fail("sampled"), reference, **settings)


def test_nan_is_named_by_sample_but_padding_may_hold_it(eager):
    def broken_from(position):
        seen = 0

        def sample(indices, seed):
            nonlocal seen
            images = FAKE[indices] / 255
            images[seen + np.arange(5) >= position, 0, 0, 0] = np.nan
            seen += 5
            return eager.array(images)

        return sample

    assert score(broken_from(23), value_range=(0, 1)).fid == expected_fid(23)
    with pytest.raises(ValueError, match="NaN or infinite pixels, in sample 22"):
        score(broken_from(22), value_range=(0, 1))


def test_each_batch_has_its_own_seed_which_follows_the_run_seed():
    def seeds(seed):
        seen = []
        score(lambda i, batch_seed: seen.append(batch_seed) or FAKE[i], seed=seed, num_samples=500)
        return seen

    assert seeds(0) == seeds(0)
    assert len({*seeds(0), *seeds(1), *seeds(2**70)}) == 300
    assert all(type(seed) is int and 0 <= seed < 2**31 for seed in seeds(1))


def test_the_reference_may_be_a_file_or_a_folder(eager, tmp_path):
    def extractor(images):
        assert isinstance(images, type(eager.array(0)))
        return du.to_numpy(images).mean(axis=(2, 3))

    save_statistics(tmp_path / "real.npz", REAL_MOMENTS)
    for reference in (str(tmp_path / "real.npz"), write_folder(tmp_path / "real", REAL)):
        result = score(
            lambda i, _: eager.array(FAKE[i].transpose(0, 3, 1, 2)), reference, extractor=extractor
        )
        assert dataclasses.astuple(result) == (expected_fid(23), None, None, None)


def test_a_wrong_reference_is_found_before_the_work_is_done(tmp_path):
    calls = []

    def sample(indices, seed):
        calls.append(seed)
        return FAKE[indices]

    def named(images):
        return colours(images)

    named.protocol = "colours"
    save_statistics(tmp_path / "other.npz", Statistics(*REAL_MOMENTS, protocol="other"))
    save_statistics(tmp_path / "wide.npz", (np.zeros(4), np.eye(4)))
    with pytest.raises(ValueError, match=r"other\.npz has protocol 'other' but .* 'colours'"):
        score(sample, tmp_path / "other.npz", extractor=named)
    with pytest.raises(FileNotFoundError, match=r"absent\.npz"):
        score(sample, tmp_path / "absent.npz", extractor=None)
    assert calls == []
    with pytest.raises(ValueError, match=r"wide\.npz has 4 features but the extractor has 3"):
        score(sample, tmp_path / "wide.npz")
    assert len(calls) == 1
    assert score(sample, extractor=named).protocol == "colours"


def test_the_default_extractor_is_inception_and_never_random():
    with pytest.raises(FileNotFoundError, match="no Inception weight file"):
        score(fake, extractor=None)


@pytest.mark.parametrize(
    ("sample", "settings", "error", "message"),
    [
        (lambda i, _: FAKE[i] / 255, {}, ValueError, "float64, so pass value_range"),
        (lambda i, _: FAKE[i] * 1.0, {"value_range": (0, 1)}, ValueError, "far outside"),
        (lambda i, _: FAKE[i] / 127.5 - 1, {"value_range": (0, 1)}, ValueError, "from -1 to"),
        (lambda i, _: np.int32(FAKE[i]), {}, TypeError, "uint8 or floating-point, got int32"),
        (lambda i, _: FAKE[:4], {}, ValueError, "one image per index, 5, got 4"),
        (lambda i, _: FAKE[0], {}, ValueError, r"per index, 5, got 4: shape \(4, 4, 3\)"),
        (lambda i, _: None, {}, TypeError, "the result of sample .* got None"),
        (FAKE, {}, TypeError, r"sample must be a function of \(indices, seed\)"),
        (fake, {"num_samples": 1}, ValueError, "num_samples must be at least 2"),
        (fake, {"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        (fake, {"extractor": du.generative.DINOv2}, TypeError, "extractor must be an instance"),
        (fake, {"extractor": lambda x: x.ravel()}, ValueError, r"a row for each .* got \(240,\)"),
        (fake, {"extractor": lambda x: None}, ValueError, "a row for each .* got None"),
        (fake, {"extractor": lambda x: (x[:, 0, 0],) * 2}, ValueError, "apply a softmax"),
        (fake, {"extractor": lambda x: x[:, 0, 0] * np.nan}, ValueError, "features for sample 0"),
    ],
)
def test_bad_input(sample, settings, error, message):
    with pytest.raises(error, match=message):
        score(sample, **settings)


def test_progress_goes_to_standard_error(capsys):
    score(fake)
    assert capsys.readouterr() == ("", "")
    score(fake, progress=True)
    printed = capsys.readouterr()
    assert (printed.out, "23/23" in printed.err) == ("", True)


def test_neither_images_nor_features_are_kept():
    def peak(count):
        tracemalloc.start()
        score(
            lambda i, _: FAKE[i % 1000],
            (np.zeros(48), np.eye(48)),
            extractor=lambda x: x.reshape(len(x), 48),
            num_samples=count,
            batch_size=250,
        )
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(100)  # Imports.
    assert peak(25_000) < 1.2 * peak(2500)


def test_statistics_of_arrays_batches_and_labelled_batches(eager):
    batches = [eager.array(x) for x in np.split(REAL, [7, 7, 30])]
    sources = [eager.array(REAL), iter(batches), [[x, np.zeros(len(x))] for x in batches]]
    results = [statistics(source, extractor=colours, batch_size=30) for source in sources]
    results.append(statistics([eager.array(REAL / 255)], extractor=colours, value_range=(0, 1)))
    for result in results:
        assert result.count == 40
        assert_close((result.mu, result.sigma), REAL_MOMENTS, rtol=1e-10, atol=0)


@pytest.mark.parametrize(
    ("images", "error", "message"),
    [
        ([], ValueError, "at least 2 images, got 0"),
        (list(REAL), ValueError, r"must yield batches .* got shape \(4, 4, 3\)"),
        ([{"image": REAL}], ValueError, "must yield batches .* got dict"),
        ([REAL / 255], ValueError, "pass value_range"),
        (7, TypeError, "images must be a folder, an array or batches"),
    ],
)
def test_bad_batches(images, error, message):
    with pytest.raises(error, match=message):
        statistics(images, extractor=colours)


def planes(images):
    """An extractor for NCHW that runs on NHWC too, and gives as many features."""
    return du.to_numpy(images).reshape(len(images), 3, -1).mean(axis=2)


@pytest.mark.parametrize("name", ["real", "real.npy"])
@pytest.mark.parametrize("layout", [None, "NCHW"])
def test_statistics_of_a_path_suit_a_sampler_of_either_layout(eager, tmp_path, name, layout):
    write_folder(tmp_path / "real", REAL)
    np.save(tmp_path / "real.npy", REAL)
    reference = statistics(tmp_path / name, extractor=planes, layout=layout, progress=False)
    run = partial(score, reference=reference, extractor=planes)
    assert run(lambda i, _: eager.array(REAL[i].transpose(0, 3, 1, 2)), num_samples=40).fid < 1e-9
    assert run(lambda i, _: eager.array(FAKE[i].transpose(0, 3, 1, 2))).fid == expected_fid(23)


def test_stored_statistics_of_the_other_layout_are_refused_if_it_matters(tmp_path):
    def sample(indices, seed):
        return FAKE[indices].transpose(0, 3, 1, 2)

    def either(images):
        return planes(images) if images.shape[1] == 3 else colours(images)[0]

    def port(images):
        return np.einsum("nchw,c->nc", images, np.ones(3)) / 16

    save_statistics(tmp_path / "real.npz", statistics(REAL, extractor=planes))
    with pytest.raises(ValueError, match="came from NHWC images but the samples from NCHW"):
        score(sample, tmp_path / "real.npz", extractor=planes)
    with pytest.raises(ValueError, match="a came from NHWC images but b from NCHW"):
        frechet_distance(*(statistics(x, extractor=planes) for x in (REAL, sample(range(9), 0))))
    for extractor in (either, port):
        reference = statistics(REAL, extractor=colours)
        assert score(sample, reference, extractor=extractor).fid == expected_fid(23)


def first_values(images):
    """An extractor that runs on any form, and gives as many features."""
    return du.to_numpy(images).reshape(len(images), -1)[:, :3]


@pytest.mark.parametrize("shape", [(6, 5), (6, 5, 1), (1, 6, 5), (3, 6, 5)])
def test_a_grey_reference_takes_the_samples_form(eager, tmp_path, shape):
    grey = random_images(9, 6, 5)
    samples = np.broadcast_to(grey.reshape(9, *np.where(np.equal(shape, 3), 1, shape)), (9, *shape))
    folder = write_folder(tmp_path, grey)
    for reference in (folder, statistics(folder, extractor=first_values), grey, grey[..., None]):
        settings = {"extractor": first_values, "num_samples": 9}
        assert score(lambda i, _: eager.array(samples[i]), reference, **settings).fid < 1e-6


@pytest.mark.parametrize(
    ("samples", "reference", "message"),
    [
        (REAL[..., :1], REAL, "grey but the reference has colour"),
        (REAL[..., 0] / 255, REAL[..., 0], "pass the samples' value_range"),
        (REAL[..., 0], REAL[..., 0] / 255, "pass the samples' value_range"),
        (REAL[..., [0, 1, 2, 2]], REAL, "only one of those is images"),
        (REAL, REAL[..., [0, 1, 2, 2]], "only one of those is images"),
    ],
)
def test_a_reference_of_another_form_is_refused(eager, samples, reference, message):
    with pytest.raises(ValueError, match=message):
        score(lambda i, _: eager.array(samples[i]), reference, extractor=first_values)


def test_an_extractor_that_fails_on_files_is_told_how_they_came(tmp_path):
    with pytest.raises(AttributeError, match=r"numpy array .*\(40, 4, 4, 3\).*like=.*layout="):
        statistics(write_folder(tmp_path, REAL), extractor=lambda x: x.float())


@pytest.mark.parametrize("brightness", [1, 0.4])
@pytest.mark.parametrize(("low", "declared"), [(0, (-1, 1)), (0, (0, 255)), (-1, (0, 255))])
def test_a_value_range_that_is_too_wide_is_refused(eager, low, declared, brightness):
    images = low + REAL / 255 * (1 - low) * brightness
    with pytest.raises(ValueError, match=rf"looks like value_range=\({low}, 1\)"):
        score(lambda i, _: eager.array(images[i]), value_range=declared)


@pytest.mark.parametrize(
    ("low", "high", "declared"),
    [(0, 0.1, (-1, 1)), (0.05, 0.6, (-1, 1)), (0, 0.4, (0, 1)), (0, 0, (0, 255)), (0, 9, (0, 255))],
)
def test_pale_and_dark_images_in_the_right_range_are_scored(low, high, declared):
    images = low + REAL / 255 * (high - low)
    pixels = du.generative.to_uint8(images, value_range=declared)
    assert score(lambda i, _: images[i], value_range=declared) == score(lambda i, _: pixels[i])


def test_a_loader_as_the_reference_points_to_statistics():
    with pytest.raises(TypeError, match=r"a folder.*got generator.*statistics\(loader\)"):
        score(fake, (batch for batch in [REAL]))


def test_a_result_with_kid_pickles_though_its_class_is_private():
    result = score(fake, REAL, kid=True)
    assert not hasattr(du.generative, type(result).__name__)
    assert pickle.loads(pickle.dumps(result)).kid == result.kid
    assert result.kid.mean > 0
