import resource

import numpy as np
import pytest

from dualutils.monitor import ScalarLog, _history, read_scalars
from support.runner import assert_identical


def write(folder, steps, **options):
    with ScalarLog(folder, **options) as log:
        for step in steps:
            log.write(step, loss=step / 2, **{'größe "%s"': -np.inf})
    return folder / "scalars.jsonl"


def expected(steps):
    steps = np.array(steps)
    return {"loss": (steps, steps / 2), 'größe "%s"': (steps, np.full(len(steps), -np.inf))}


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data.rstrip(),
        lambda data: data.replace(b"\n", b"\n \n"),
        lambda data: data + b'{"step": 4, "val',
        lambda data: data + b"\0" * 9,
    ],
    ids=["clean", "windows", "no last newline", "blank lines", "killed", "power cut"],
)
@pytest.mark.parametrize("start", [2, 3])
def test_a_file_as_editors_and_kills_leave_it_reads_and_goes_on(tmp_path, change, start):
    path = write(tmp_path, [1, 2, 3])
    path.write_bytes(change(path.read_bytes()))
    assert_identical(read_scalars(tmp_path), expected([1, 2, 3]))
    write(tmp_path, [start, 5], resume_from=start)
    assert_identical(read_scalars(path), expected([*range(1, start + 1), 5]))
    assert path.read_bytes().count(b'"loss"') == start + 1


def test_damage_and_other_programs_files_are_named_and_kept(tmp_path):
    path = write(tmp_path, [1, 2])
    path.write_bytes(path.read_bytes().replace(b'"step": 2', b'"stop": 2'))
    with pytest.raises(ValueError, match="line 3: expected JSON"):
        read_scalars(tmp_path)
    for data in (b'{"step": 1, "loss": 2}\n', path.read_text().encode("utf-16")):
        path.write_bytes(data)
        for call in (read_scalars, ScalarLog):
            with pytest.raises(ValueError, match=r"must begin with .* in UTF-8"):
                call(tmp_path)
        assert path.read_bytes() == data


def test_a_full_disk_raises_at_the_flush_and_loses_no_line(tmp_path, monkeypatch):
    monkeypatch.setattr(_history, "_FLUSH_SECONDS", -1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with ScalarLog(tmp_path) as log:
        resource.setrlimit(resource.RLIMIT_FSIZE, (40, limits[1]))
        try:
            for step in range(3):
                log.write(step, loss=1)
            with pytest.raises(OSError, match="File too large"):
                log.flush()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_scalars(tmp_path)["loss"][0].tolist() == [0, 1, 2]
