"""The `dualutils` command. Each subcommand imports what it needs only when it runs."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dualutils
from dualutils._core.backends import FRAMEWORKS

_USER_ERRORS = (ModuleNotFoundError, OSError, ValueError)
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return the exit status. An error of the user's is one line."""
    try:
        arguments = _parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = arguments.run(arguments)
    except _USER_ERRORS as error:
        _report("error", error)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


def _report(kind: str, message: object) -> None:
    print(f"dualutils: {kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _report("warning", message)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dualutils", description=dualutils.__doc__)
    parser.add_argument("--version", action="version", version=dualutils.__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    summary = "check every utility on this machine's own backends and devices"
    check = commands.add_parser("check", help=summary, description=summary)
    check.add_argument(
        "--compile",
        action="store_true",
        help="also compile each per-step call and run the adapters on the CPU, as is always done "
        "on an accelerator",
    )
    check.set_defaults(run=_check)

    samples = "a folder, a zip of images, or a .npy or .npz of uint8 images"
    summary = "save the feature statistics of a set of images"
    stats = commands.add_parser("stats", help=summary, description=summary)
    stats.add_argument("folder", metavar="IMAGES", type=Path, help=samples)
    stats.add_argument("out", metavar="OUT.npz", type=Path, help="the file to write")
    _add_extractor_options(stats)
    stats.set_defaults(run=_stats)

    summary = "print the FID between two sets of images, and the Inception Score of the first"
    fid = commands.add_parser("fid", help=summary, description=summary)
    add = fid.add_argument
    add("a", metavar="A", type=Path, help=f"the generated set: saved statistics, {samples}")
    add("b", metavar="B", type=Path, help="the real set, in any of those forms")
    add("--kid", action="store_true", help="also KID; both sets must be images")
    add("--prdc", action="store_true", help="also precision, recall, density and coverage")
    add("--prdc-k", type=int, default=5, metavar="K", help="the neighbour for --prdc; default: 5")
    add("--json", action="store_true", help="print one JSON object")
    _add_extractor_options(fid)
    fid.set_defaults(run=_fid)
    return parser


def _add_extractor_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    extractors = ["inception", "dinov2", "gan-metrics"]
    add("--extractor", choices=extractors, default="inception", help="default: inception")
    add("--weights", help="an Inception weight file, or a DINOv2 model's name or folder")
    add("--backend", choices=FRAMEWORKS, help="runs Inception; default: the one installed")
    add("--batch-size", type=int, default=50, metavar="N", help="default: 50")
    add("--quiet", action="store_true", help="show no progress")


def _check(arguments: argparse.Namespace) -> int:
    from dualutils._cli.check.command import main as check

    return check(compiled=arguments.compile)


def _stats(arguments: argparse.Namespace) -> int:
    from dualutils._cli import scores

    scores.stats(arguments)
    return 0


def _fid(arguments: argparse.Namespace) -> int:
    from dualutils._cli import scores

    scores.fid(arguments)
    return 0
