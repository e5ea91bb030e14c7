"""`data_parameters` beside the real `tensorboard_logger`, whose own files are the reference."""

import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from dualutils.compat import data_parameters as utils
from support.processes import run_python

pytestmark = pytest.mark.slow


def log_everything(module):
    module.log_value("plain/loss", 0.5, 3)
    module.log_value("no step", 1.5)
    for name in ("acc@1", "acc 1", "acc@1", "_hidden (é)"):
        module.log_value(name, np.float32(2), step=4)
    module.log_histogram("values", [1.0, 2.0, 4.0], 5)
    module.log_histogram("counts", ([0, 1, 3], [7, 2]))


def script(root):
    import tensorboard_logger

    tensorboard_logger.configure(f"{root}/reference")
    log_everything(tensorboard_logger)

    utils.generate_log_dir(Namespace(log_dir=f"{root}/ours", restart=False))
    log_everything(utils)
    utils.generate_log_dir(Namespace(log_dir=f"{root}/theirs", restart=False))
    log_everything(tensorboard_logger)

    for step in range(2):
        utils.generate_log_dir(Namespace(log_dir=f"{root}/both", restart=True))
        for module in (utils, tensorboard_logger, utils):
            module.log_value(module.__name__, 1.0, step)
    with pytest.raises(ValueError, match="already configured"):
        tensorboard_logger.configure(f"{root}/again")

    tensorboard_logger.tensorboard_logger._default_logger = utils._board = None
    tensorboard_logger.configure(f"{root}/set up by the script")
    tensorboard_logger.log_value("theirs", 1.0)
    utils.log_stats([1.0, 3.0], "ours", 2)
    with pytest.raises(ValueError, match="already configured"):
        utils.configure(f"{root}/again")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    with pytest.MonkeyPatch.context() as patch:
        # The package's generated code is too old for protobuf's compiled implementation.
        patch.setenv("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", "python")
        run_python(__file__, str(folder), imported="torch")
    return folder


def read(folder):
    """Each event's step, tag and contents. The folder must hold one file."""
    (file,) = Path(folder).iterdir()
    events = LegacyEventFileLoader(str(file)).Load()
    return [(e.step, value.tag, value) for e in events for value in e.summary.value]


@pytest.mark.parametrize("folder", ["ours", "theirs"])
def test_events_are_those_that_the_package_writes(root, folder):
    def outline(folder):
        return [
            (step, tag, x.simple_value, x.histo.min, x.histo.max, sum(x.histo.bucket))
            for step, tag, x in read(folder)
        ]

    assert outline(root / folder) == outline(root / "reference")
    assert len(outline(root / folder)) == 8
    ours, reference = (read(root / name)[-1][2].histo for name in (folder, "reference"))
    assert (ours.bucket, ours.bucket_limit) == (reference.bucket, reference.bucket_limit)


def test_both_ways_to_log_share_one_file_also_after_a_restart(root):
    names = [utils.__name__, "tensorboard_logger", utils.__name__]
    assert [(step, tag) for step, tag, _ in read(root / "both")] == [(1, name) for name in names]


def test_a_logger_that_the_script_set_up_gets_our_events(root):
    found = {tag: x.simple_value for _, tag, x in read(root / "set up by the script")}
    stats = {"ours/highest": 3, "ours/lowest": 1, "ours/mean": 2, "ours/std": 2**0.5}
    assert found == pytest.approx({"theirs": 1, **stats, "ours": 0})


if __name__ == "__main__":
    script(*sys.argv[1:])
