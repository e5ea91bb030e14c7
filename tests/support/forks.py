"""Python processes that start with the frameworks imported, since that takes most of a job's time.

A server imports them and does nothing else, so it has no threads and may fork. Its child runs a
command as `python` would, and ends through the interpreter's own exit. All its children hash
strings alike, so a test of what ranks must agree on, or of an import, needs a new interpreter.
"""

import atexit
import functools
import gc
import importlib
import os
import pickle
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

# What a process that uses one of these soon imports too.
_FOLLOWERS = {
    "torch": ["torch._dynamo", "torch.distributed.fsdp"],
    "jax": ["flax.linen", "flax.nnx", "optax"],
}


class Fork:
    """What the tests need of `subprocess.Popen`."""

    def __init__(self, modules, arguments, *, env, cwd, stdout, stderr):
        self.args, self.returncode = arguments, None
        self._server = _server(frozenset(_FOLLOWERS.keys() & modules))
        command = arguments, env, cwd or Path.cwd(), [stdout.name, stderr.name]
        self.pid = self._ask("fork", modules, command)

    def _ask(self, *request):
        pickle.dump(request, self._server.stdin)
        self._server.stdin.flush()
        return pickle.load(self._server.stdout)

    def poll(self):
        if self.returncode is None:
            self.returncode = self._ask("poll", self.pid)
        return self.returncode

    def wait(self, timeout=60):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


@functools.cache
def _server(frameworks):
    """There is one for each set of frameworks, so that a job of one does not see the other."""
    from support.processes import child_environment

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([sys.executable, "-m", __name__], env=child_environment(), **pipes)
    atexit.register(server.communicate)
    return server


def _serve():
    """Answer requests until there are no more. A child returns its command."""
    with os.fdopen(os.dup(1), "wb", buffering=0) as answers:
        os.dup2(2, 1)  # An import may print.
        while sys.stdin.buffer.peek():
            kind, *request = pickle.load(sys.stdin.buffer)
            if kind == "poll":
                ended, status = os.waitpid(request[0], os.WNOHANG)
                pickle.dump(os.waitstatus_to_exitcode(status) if ended else None, answers)
                continue
            modules, command = request
            for name in ["ml_dtypes", "pytest", *modules]:
                for each in [name, *_FOLLOWERS.get(name, [])]:
                    importlib.import_module(each)
            gc.freeze()  # Or a child's collector would copy every page.
            if not (pid := os.fork()):
                return command
            pickle.dump(pid, answers)
    os._exit(0)


def _become(arguments, environment, folder, outputs):
    for number, path in enumerate([os.devnull, *outputs]):
        os.dup2(opened := os.open(path, os.O_RDWR | os.O_APPEND), number)
        os.close(opened)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    # What an import would have drawn, or read from the environment.
    sys.modules["numpy"].random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_num_cpu_devices", int(environment["JAX_NUM_CPU_DEVICES"]))
    first, *rest = arguments
    if first == "-c":
        sys.argv, sys.path[0] = [first, *rest[1:]], ""
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv, sys.path[0] = rest, str(folder)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, str(Path(first).parent)
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    _become(*_serve())
