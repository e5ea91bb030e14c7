import json
import re
import shutil

import numpy as np
import pytest

from dualutils._cli import scores as _commands
from dualutils._cli.main import main
from dualutils.generative import Statistics, kernel_distance, load_statistics, prdc, save_statistics
from generative.material import colours, frechet_by_sqrtm, random_images, write_folder
from support.processes import run_python
from support.runner import assert_close

REAL, FAKE = random_images(12, 4, 4, 3), random_images(9, 4, 4, 3, seed=1) // 2


@pytest.fixture(autouse=True)
def _in_a_folder_with_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "real", REAL)
    write_folder(tmp_path / "fake", FAKE)


@pytest.fixture
def cheap(monkeypatch):
    """Put a cheap extractor in the network's place; return the sizes of the batches it sees."""
    seen = []

    def extractor(images):
        seen.append(len(images))
        return colours(images)

    extractor.protocol = "colours"
    monkeypatch.setattr(_commands, "Inception", lambda weights: extractor)
    return seen


@pytest.mark.filterwarnings("default:2 samples")
@pytest.mark.slow
def test_stats_with_the_inception_network(inception, pth, tmp_path, capsys):
    write_folder(tmp_path / "two", REAL[:2])
    assert main(["stats", "two", "out/two.npz", "--weights", str(pth), "--backend", "torch"]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"out/two.npz: 2 images, 2048 features, {inception.protocol}\n"
    assert "2/2" in printed.err
    assert "\ndualutils: warning: 2 samples give a singular covariance" in printed.err
    assert_close(load_statistics("out/two.npz").mu, inception(REAL[:2]).features.mean(axis=0))


@pytest.mark.usefixtures("cheap")
def test_folders_and_files_give_the_same_distance(capsys):
    for name in ("fake", "real"):
        assert main(["stats", name, f"{name}.npz", "--batch-size", "5"]) == 0
    capsys.readouterr()
    expected = frechet_by_sqrtm(colours(FAKE)[0], colours(REAL)[0])
    for a in ("fake", "fake.npz"):
        for b in ("real", "real.npz"):
            assert main(["fid", a, b, "--json", "--quiet"]) == 0
            printed = capsys.readouterr()
            result = json.loads(printed.out)
            assert (result["fid"], result["protocol"]) == (pytest.approx(expected), "colours")
            assert (result["inception_score"] is None) == a.endswith(".npz")
            assert printed.err == ""


@pytest.mark.usefixtures("cheap")
def test_a_folder_sorted_by_class_keeps_its_inception_score(tmp_path, capsys):
    for number, colour in enumerate(np.eye(3, dtype=np.uint8) * 255):
        write_folder(
            tmp_path / "classes" / str(number), [np.tile(colour, (2 + number, 4, 1))] * 100
        )
    assert main(["fid", "classes", "real"]) == 0
    printed = capsys.readouterr().out
    assert re.fullmatch(
        r"FID: \S+\nInception Score: 2\.[89]\d+ \+/- \S+\nProtocol: colours\n", printed
    )


def test_kid_and_prdc_come_from_the_same_pass(cheap, capsys):
    assert main(["fid", "fake", "real", "--json", "--quiet"]) == 0
    plain = json.loads(capsys.readouterr().out)
    assert list(plain) == ["fid", "inception_score", "inception_score_std", "protocol"]
    cheap.clear()
    assert main(["fid", "fake", "real", "--json", "--kid", "--prdc", "--prdc-k", "3"]) == 0
    assert cheap == [len(FAKE), len(REAL)]
    features = colours(REAL)[0], colours(FAKE)[0]
    kid, scores = kernel_distance(*features), prdc(*features, k=3)
    expected = plain | {"kid": kid.mean, "kid_std": kid.std} | scores._asdict()
    assert json.loads(capsys.readouterr().out) == expected
    assert main(["fid", "fake", "real", "--kid", "--prdc"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[2] == f"KID: {kid.mean:.6f}"  # One estimate has no spread.
    names = [line.split(":")[0] for line in lines]
    assert names[2:] == ["KID", "Precision", "Recall", "Density", "Coverage", "Protocol"]


@pytest.mark.usefixtures("cheap")
def test_archives_score_as_their_folder(capsys):
    shutil.make_archive("fake", "zip", base_dir="fake")
    np.save("fake.npy", FAKE)
    np.savez_compressed("samples.npz", FAKE, np.arange(len(FAKE)))
    results = []
    for name in ("fake", "fake.zip", "fake.npy", "samples.npz"):
        assert main(["stats", name, "out.npz"]) == 0
        assert main(["fid", name, "real", "--kid"]) == main(["fid", "real", name]) == 0
        results.append((capsys.readouterr().out, load_statistics("out.npz").sigma.tolist()))
    assert results[1:] == results[:1] * 3


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("stats absent out.npz", "there is no folder absent"),
        ("stats real fake/0000.png", "the output must be an .npz file"),
        ("stats real wide.npz/out.npz", "cannot write wide.npz/out.npz"),
        ("stats real out.npz --batch-size 0", "--batch-size must be at least 1"),
        ("stats real out.npz --extractor gan-metrics --weights w", "--weights does not apply"),
        ("stats wide.npz out.npz", "wide.npz holds no samples"),
        ("stats samples.npz samples.npz", "samples.npz holds images or other data, which"),
        ("fid fake wide.npz --kid", "wide.npz holds only statistics"),
        ("fid fake real --prdc --prdc-k 9", "more than k=9 samples, but fake has 9"),
        ("fid fake real --prdc --prdc-k 0", "--prdc-k must be at least 1"),
        ("fid fake absent.npz", "no statistics file or folder absent.npz"),
        ("fid fake real/0000.png", "cannot read statistics from real/0000.png"),
        ("fid fake other.npz", "other.npz has protocol 'other' but the extractor has 'colours'"),
        ("fid fake wide.npz", "wide.npz has 4 features but the extractor has 3"),
        ("fid other.npz wide.npz", "other.npz has 3 features but wide.npz has 4"),
    ],
)
def test_mistakes_get_one_line_before_any_long_work(cheap, capsys, command, message):
    save_statistics("other.npz", Statistics(np.zeros(3), np.eye(3), protocol="other"))
    save_statistics("wide.npz", (np.zeros(4), np.eye(4)))
    np.savez("samples.npz", FAKE)
    name, *arguments = command.split()
    assert main([name, "--quiet", "--batch-size", "3", *arguments]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert re.fullmatch(f"dualutils: error: .*{re.escape(message)}.*\n", printed.err)
    assert len(cheap) <= 1


def test_usage(capsys):
    assert main([]) == main(["fid", "real"]) == 2
    assert main(["stats", "--help"]) == 0
    assert "IMAGES OUT.npz" in capsys.readouterr().out


@pytest.mark.slow
def test_two_files_need_no_framework_and_no_weights():
    save_statistics("a.npz", ([0.0], [[1.0]]))
    save_statistics("b.npz", ([3.0], [[9.0]]))
    script = (
        "import runpy, sys; sys.modules.update(torch=None, jax=None);"
        "runpy.run_module('dualutils', run_name='__main__')"
    )
    assert run_python("-c", script, "fid", "a.npz", "b.npz") == "FID: 13.0000\n"
