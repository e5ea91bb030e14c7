"""Real multi-process jobs on loopback, started with the variables that torchrun would set."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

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


def run_python(*arguments, timeout=240, cwd=None, **variables):
    """Run the interpreter to a successful end, and return what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=child_environment(**variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def torchrun(processes, script, *arguments, **options):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", processes]
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return run_python(*launcher, *address, script, *arguments, **options)


def torchrun_variables(rank, size, port):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, **address}


def start_ranks(size, command, *, launcher=torchrun_variables, timeout=240, **variables):
    """Run `python *command` once per rank; return each one's exit code and output."""
    port = free_port()
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(size)]
        ranks = []
        for rank, log in enumerate(logs):
            environment = child_environment(**launcher(rank, size, port), **variables)
            arguments = [sys.executable, *map(str, command)]
            process = subprocess.Popen(arguments, env=environment, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.kill)
            ranks.append(process)
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in ranks:
                process.wait(timeout)
        for log in logs:
            log.seek(0)
        return [(process.poll(), log.read()) for process, log in zip(ranks, logs, strict=True)]


def run_ranks(job, backend, size, *arguments, **options):
    """Call `job(backend, *arguments)` in `size` initialised processes; return each one's result.

    `job` is a top-level function of a module under tests/, and its result must pickle. A job
    costs seconds to start, so let one job gather the results for several tests.
    """
    with tempfile.TemporaryDirectory() as folder:
        call = (job.__code__.co_filename, job.__name__, backend, arguments)
        Path(folder, "call").write_bytes(pickle.dumps(call))
        outcomes = start_ranks(size, ["-m", "support.rank_main", folder], **options)
        assert all(code == 0 for code, _ in outcomes), "\n".join(log for _, log in outcomes)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]
