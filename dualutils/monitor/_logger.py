"""A logger for the console and `log.txt` that speaks on the main process only."""

import logging
import re
import sys
from pathlib import Path

from tqdm import tqdm

import dualutils as du
from dualutils._core.files import StrPath, as_path

FILE_ONLY = "dualutils_file_only"
"""A record with this attribute set skips the console, where a bar already shows it."""

_ESCAPE_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


def get_logger(directory: StrPath | None = None) -> logging.Logger:
    """The run's logger: to stderr and, once given a directory, to the end of `log.txt` there.

    It is silent off the main process, and calling again never repeats a line. `Progress.track`
    reports here too.

    Args:
        directory: The folder for `log.txt`, which is made if it is missing. Another folder moves
            the log there, and None leaves it where it is.

    Returns:
        The standard logger named "dualutils", at level INFO.

    >>> get_logger().name
    'dualutils'
    """
    logger = logging.getLogger("dualutils")
    logger.propagate = False  # A root handler would print each line again.
    attach_handlers(logger, directory)
    return logger


def attach_handlers(logger: logging.Logger, directory: StrPath | None) -> None:
    if directory is not None:
        directory = as_directory(directory)
    if not any(isinstance(handler, _Console) for handler in logger.handlers):
        logger.setLevel(logging.INFO)
        logger.addHandler(_configured(_Console()))
    if directory is not None and du.distributed.is_main():
        directory.mkdir(parents=True, exist_ok=True)
        file = _File(directory / "log.txt", encoding="utf-8", errors="backslashreplace")
        for handler in [each for each in logger.handlers if isinstance(each, _File)]:
            logger.removeHandler(handler)
            handler.close()
        logger.addHandler(_configured(file))


def as_directory(directory: StrPath) -> Path:
    path = as_path("directory", directory).absolute()
    if path.exists() and not path.is_dir():
        raise ValueError(f"directory must be a folder, but {path} is a file")
    return path


def _configured(handler: logging.Handler) -> logging.Handler:
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%Y-%m-%d %H:%M:%S"))
    # Asking again at each line serves a logger that was made before the process group.
    was_main = du.distributed.is_main()
    handler.addFilter(lambda _: was_main and du.distributed.is_main())
    return handler


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, FILE_ONLY, False):
            return
        try:
            line = self.format(record)
            # tqdm lifts any bar out of the way.
            tqdm.write(line if sys.stderr.isatty() else _ESCAPE_CODE.sub("", line), sys.stderr)
        except Exception:
            self.handleError(record)


class _File(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return _ESCAPE_CODE.sub("", super().format(record))
