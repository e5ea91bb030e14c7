"""The limits on a zip archive or `.npz` file, which are checked before anything is expanded."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

# An archive may always expand to this size, and beyond it to this multiple of its own.
FREE_BYTES = 2**30
MAX_RATIO = 250

UNPACK_OTHERS = "unpack any other archive, such as a .tar.gz, first"

_ENCRYPTED = 0x1


def require_readable(path: Path, members: Sequence[zipfile.ZipInfo]) -> None:
    """Judge by the stated sizes: zipfile gives no more of a member than its size says."""
    for member in members:
        if member.flag_bits & _ENCRYPTED:
            raise ValueError(f"{member.filename} is encrypted; unpack the archive first")
        # zipfile expands the others without regard to the size asked for.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            method = zipfile.compressor_names.get(member.compress_type, "an unknown method")  # type: ignore[attr-defined]
            raise ValueError(
                f"{member.filename} is compressed by {method}, not deflate; "
                "unpack the archive first"
            )
    size, expanded = path.stat().st_size, sum(member.file_size for member in members)
    if expanded > max(FREE_BYTES, MAX_RATIO * size):
        raise ValueError(
            f"its {size:,} bytes expand to {expanded:,}, past the limit of "
            f"{FREE_BYTES / 2**30:g} GiB or {MAX_RATIO} times its size. If you trust it, unpack it "
            "or save it without compression"
        )
