"""`wait=False`. A gate holds the writer back, so no test depends on who is faster."""

import collections
import concurrent.futures
import errno
import gc
import subprocess
import sys
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from dualutils.checkpoint import Manager, _container, _snapshot, load, load_per_process, save
from support.processes import child_environment


@pytest.fixture
def path(tmp_path):
    return tmp_path / "last.safetensors"


@pytest.fixture
def gate(monkeypatch, tmp_path):
    """Nothing is written in a thread until this event is set."""
    event, write = threading.Event(), _container.write

    def gated(*arguments):
        assert threading.current_thread() is threading.main_thread() or event.wait(60)
        write(*arguments)

    monkeypatch.setattr(_container, "write", gated)
    yield event
    event.set()
    Manager(tmp_path).wait()


def open_soon(gate):
    threading.Timer(0.05, gate.set).start()


def fail_in_the_background(monkeypatch, start):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_the_disk(*arguments):
        try:
            refuse(*arguments)
        finally:
            refuse()  # As closing a file with buffered bytes does.

    with monkeypatch.context() as patch:
        patch.setattr(_container, "write", fill_the_disk)
        future = start()
        concurrent.futures.wait([future])
    return future


@pytest.mark.parametrize("piece_bytes", [2**24, 4], ids=["whole", "in_threads"])
def test_the_file_is_the_one_that_a_blocking_save_writes(eager, path, piece_bytes, monkeypatch):
    monkeypatch.setattr(_snapshot, "_PIECE_BYTES", piece_bytes)
    tree = {
        "half": eager.array([1.5, 2.5, 3.5], "bfloat16"),
        "turned": eager.array(np.arange(6).reshape(2, 3)).T,
        "scalar": eager.array(2.0),
        "others": [np.zeros((0, 2)), np.array([1], ">i2"), np.array(["é"]), np.int8(3), b"raw"],
        "key": jax.random.key(1),
    }
    save(path, tree, per_process=1)
    expected = path.read_bytes()
    path.unlink()
    future = save(path, tree, per_process=1, wait=False)
    assert isinstance(future, concurrent.futures.Future)
    assert future.result().read_bytes() == expected


def test_later_changes_and_donations_do_not_reach_the_file(path, gate, gpu):
    tree = {"torch": torch.ones(99), "gpu": torch.ones(99, device=gpu), "numpy": np.ones(99)}
    tree |= {"jax": jnp.ones(99), "bytes": bytearray(b"old"), "list": [1]}
    own = collections.deque([np.ones(1)])
    future = save(path, tree, per_process=own, wait=False)
    for x in (tree["torch"], tree["gpu"], tree["numpy"], own[0]):
        x += 1
    address = tree["jax"].unsafe_buffer_pointer()
    reused = jax.jit(lambda x: x + 1, donate_argnums=0)(tree["jax"]).block_until_ready()
    assert reused.unsafe_buffer_pointer() == address
    tree["bytes"][:], tree["list"][:] = b"new", [2]
    assert (future.done(), future.cancel(), path.exists()) == (False, False, False)
    gate.set()
    loaded = load(future.result(), backend="numpy")
    assert [set(loaded[name]) for name in ("torch", "gpu", "numpy", "jax")] == [{1}] * 4
    assert (loaded["bytes"], loaded["list"], load_per_process(path)[0][0]) == (b"old", [1], 1)


def test_at_most_one_copy_is_alive(path, gate, monkeypatch):
    blocks, snapshot = [], _snapshot.take

    def watched(*arguments):
        assert [block() for block in blocks] == [None] * len(blocks)
        copies = snapshot(*arguments)
        blocks.append(weakref.ref(copies[0].base))
        return copies

    monkeypatch.setattr(_snapshot, "take", watched)
    open_soon(gate)
    gc.disable()
    try:
        futures = [save(path, np.full(9, step), wait=False) for step in range(3)]
        assert load(futures[-1].result())[0] == 2
        failed = fail_in_the_background(monkeypatch, lambda: save(path, np.ones(9), wait=False))
        assert [block() for block in blocks] == [None] * 4
    finally:
        gc.enable()
    with pytest.raises(OSError, match="No space"):
        failed.result()


@pytest.mark.parametrize("reader", ["latest", "best", "entries", "load"])
def test_readers_wait_for_the_write(tmp_path, gate, reader):
    manager = Manager(tmp_path, best=("loss", "min"))
    future = manager.save(1, "tree", {"loss": 0.5}, wait=False)
    open_soon(gate)
    if reader == "load":
        assert load(tmp_path / "step_00000001.safetensors") == "tree"
    else:
        assert getattr(manager, reader)()
    assert future.done()


def test_pruning_follows_the_write_even_if_the_working_folder_changes(tmp_path, gate, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manager = Manager("run", keep=1)
    first = manager.save(1, {})
    second = manager.save(2, {}, wait=False)
    assert first.exists()
    monkeypatch.chdir("run")
    gate.set()
    assert [tmp_path / second.result()] == list((tmp_path / "run").iterdir())


@pytest.mark.parametrize("where", ["future", "save", "background save", "wait"])
def test_a_failure_is_raised_once_and_costs_no_earlier_file(tmp_path, monkeypatch, where):
    manager = Manager(tmp_path, keep=1)
    first = manager.save(1, {})
    future = fail_in_the_background(monkeypatch, lambda: manager.save(2, {}, wait=False))
    assert manager.latest() == first
    calls = {
        "future": future.result,
        "save": lambda: save(tmp_path / "other", {}),
        "background save": lambda: manager.save(3, {}, wait=False),
        "wait": manager.wait,
    }
    with pytest.raises(OSError, match=r"No space(.|\n)*background save of .*step_00000002"):
        calls[where]()
    assert list(tmp_path.iterdir()) == [first]
    assert load(manager.save(3, "next")) == "next"


def test_bad_input_is_raised_at_once(path):
    with pytest.raises(TypeError, match=r"tree\['model'\]"):
        save(path, {"model": object()}, wait=False)
    with pytest.raises(IsADirectoryError):
        save(path.parent, {}, wait=False)
    with pytest.raises(TypeError, match="wait must be"):
        save(path, {}, wait=None)


FULL_DISK_AND_EXIT = """
import gc, os, resource, sys, threading, numpy as np
from dualutils.checkpoint import Manager, _container

manager, write, forked = Manager(".", keep=1), _container.write, threading.Event()
started = threading.Event()

def pause_half_way(file, tensors, contents, metadata):
    def paused():
        yield contents[0]
        started.set()
        forked.wait()
        yield contents[1]
    write(file, tensors, paused(), metadata)

_container.write = pause_half_way
manager.save(1, [np.ones(9), np.ones(9)], wait=False)
started.wait()
if (child := os.fork()) == 0:  # As a DataLoader does for its workers.
    gc.collect()
    manager.wait()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
forked.set()
manager.wait()
_container.write = write

resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
for step in range(2, 5):
    try:
        manager.save(step, np.ones(2**18), wait=False)
        manager.wait()
    except OSError as error:
        print(error.strerror, os.listdir())
manager.save(5, np.ones(int(sys.argv[1])), wait=False)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("size", "last"), [(2**16, 5), (2**18, 1)], ids=["fits", "fails"])
def test_a_fork_a_full_disk_and_an_exit_lose_nothing(tmp_path, size, last):
    command = [sys.executable, "-c", FULL_DISK_AND_EXIT, str(size)]
    done = subprocess.run(
        command, cwd=tmp_path, env=child_environment(), capture_output=True, text=True, timeout=120
    )
    assert done.stdout == "File too large ['step_00000001.safetensors']\n" * 3, done.stderr
    assert list(tmp_path.iterdir()) == [Manager(tmp_path).latest()]
    assert [entry.step for entry in Manager(tmp_path).entries()] == [last]
    assert ("checkpoint was not saved" in done.stderr) == (last == 1)
    assert ("step_00000005" in done.stderr) == (last == 1)
    assert done.returncode == (120 if last == 1 else 0)
