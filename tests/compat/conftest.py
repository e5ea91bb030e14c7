import builtins
import logging

import pytest
import torch

from dualutils.compat import data_parameters


@pytest.fixture(autouse=True)
def _undo_global_settings(monkeypatch):
    """These modules change what a script owns: print, the root logger, flags and variables."""
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    monkeypatch.setattr(builtins, "print", print)
    for flag in ("deterministic", "benchmark"):
        monkeypatch.setattr(torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    monkeypatch.setattr(data_parameters, "_board", None)
    yield
    if data_parameters._board is not None:
        data_parameters._board.close()
    for handler in root.handlers[:]:
        if handler not in handlers and type(handler).__module__.startswith("dualutils"):
            root.removeHandler(handler)
            handler.close()
    root.setLevel(level)


@pytest.fixture(autouse=True)
def _no_download(monkeypatch, tmp_path):
    monkeypatch.setenv("DUALUTILS_INCEPTION_WEIGHTS", str(tmp_path / "absent.safetensors"))
