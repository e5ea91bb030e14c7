"""Real multi-process jobs on loopback, started with the variables that torchrun would set."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import types
from pathlib import Path

from support.forks import Fork

ROOT = Path(__file__).parents[2]


def free_port():
    """A free loopback port whose successor is free too: JAX's coordinator takes that one."""
    while True:
        with socket.socket() as first, socket.socket() as second, contextlib.suppress(OSError):
            first.bind(("127.0.0.1", 0))
            port = first.getsockname()[1]
            if port < 65535:
                second.bind(("127.0.0.1", port + 1))
                return port


def child_environment(**variables):
    paths = ROOT / "tests", ROOT / "tests" / "support" / "startup", os.getenv("PYTHONPATH")
    return {
        **os.environ,
        # With CUDA, init wants a GPU for each rank, which a machine may not have.
        "CUDA_VISIBLE_DEVICES": "",
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "1",
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        # Or each of them would compile the library's source anew.
        "PYTHONDONTWRITEBYTECODE": "",
        **{name: str(value) for name, value in variables.items()},
    }


@contextlib.contextmanager
def _started(arguments, imported, cwd, variables, *, joined):
    """The process, and the files that get its output and its errors."""
    arguments, environment = [*map(str, arguments)], child_environment(**variables)
    with tempfile.NamedTemporaryFile("a+") as output, tempfile.NamedTemporaryFile("a+") as errors:
        options = {"cwd": cwd, "stdout": output, "stderr": output if joined else errors}
        if imported and sys.platform == "linux":
            process = Fork(imported.split(), arguments, env=environment, **options)
        else:
            process = subprocess.Popen([sys.executable, *arguments], env=environment, **options)
        try:
            yield process, output, errors
        finally:
            process.kill()
            process.wait()


def _read(file):
    file.seek(0)
    return file.read()


def run_python(*arguments, timeout=240, cwd=None, imported="", status=0, **variables):
    """Run the interpreter until it ends with `status`, and return what it printed.

    `imported` names modules, such as "torch jax", that it may have from the start: see `forks`.
    """
    with _started(arguments, imported, cwd, variables, joined=False) as (process, output, errors):
        assert process.wait(timeout) == status, _read(output) + _read(errors)
        return _read(output)


def torchrun(processes, script, *arguments, **options):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", processes]
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return run_python(*launcher, *address, script, *arguments, imported="torch", **options)


def torchrun_variables(rank, size, port):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, **address}


def start_ranks(
    size, command, *, launcher=torchrun_variables, timeout=240, cwd=None, imported="", **variables
):
    """Run `python *command` once per rank; return each one's exit code and output."""
    port = free_port()
    with contextlib.ExitStack() as stack:
        places = [launcher(rank, size, port) | variables for rank in range(size)]
        starts = [_started(command, imported, cwd, place, joined=True) for place in places]
        ranks = [stack.enter_context(start) for start in starts]
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process, *_ in ranks:
                process.wait(timeout)
        return [(process.poll(), _read(output)) for process, output, _ in ranks]


def run_ranks(job, backend, size, *arguments, **options):
    """Call `job(backend, *arguments)` in `size` initialised processes; return each one's result.

    `job` is a top-level function of a module under tests/, and its result must pickle. The
    processes have imported the backend, and any framework that the module imports at its top.
    """
    modules = {x.__name__ for x in job.__globals__.values() if isinstance(x, types.ModuleType)}
    options.setdefault("imported", " ".join({backend} | modules & {"torch", "jax"}))
    with tempfile.TemporaryDirectory() as folder:
        call = (job.__code__.co_filename, job.__name__, backend, arguments)
        Path(folder, "call").write_bytes(pickle.dumps(call))
        outcomes = start_ranks(size, ["-m", "support.rank_main", folder], **options)
        assert all(code == 0 for code, _ in outcomes), "\n".join(log for _, log in outcomes)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]
