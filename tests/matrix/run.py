"""Install dualutils as users do, into other environments, and check each one.

    python tests/matrix/run.py [LEG ...] [--no-install] [PYTEST_OPTION ...]

Without a leg, all four run. `lowest` and `newest` keep their environments, of several GB each, in
.venv-lowest and .venv-newest, and with `--no-install` use them as they are.
"""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PINNED = ("--constraint", ROOT / "constraints.txt")
PARALLEL = ("--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


class Options(NamedTuple):
    scratch: Path
    install: bool
    pytest: list[str]


class Environment:
    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        if not folder.exists():
            subprocess.run([python, "-m", "venv", folder], check=True)

    def run(self, program, *arguments, cwd=None, variables=None, **options):
        print(f"[{self.folder.name}]", program, *arguments, flush=True)
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", **(variables or {})}
        command = [self.folder / "bin" / program, *arguments]
        options = {"check": True, **options}
        return subprocess.run(command, cwd=cwd or self.folder, env=environment, **options)

    def install(self, *arguments):
        self.run("python", "-m", "pip", "install", "--quiet", "--no-compile", *arguments)

    def check(self, *installed):
        """`dualutils check` passes, and each missing framework names its extra."""
        self.run("dualutils", "check")
        for missing in sorted({"torch", "jax"} - set(installed)):
            adapter = {"torch": "torch", "jax": "flax"}[missing]
            for code, extra in (
                (f"import dualutils; dualutils.set_backend({missing!r})", missing),
                (f"import dualutils.{adapter}", adapter),
            ):
                done = self.run("python", "-c", code, check=False, capture_output=True, text=True)
                assert f"dualutils[{extra}]" in done.stderr.splitlines()[-1], done.stderr

    def checks_the_kernels(self):
        """`dualutils check` passes where Triton would interpret. Does it have the kernels' rows?"""
        options = {"variables": {"TRITON_INTERPRET": "1"}, "stdout": subprocess.PIPE, "text": True}
        return "  Triton  " in self.run("dualutils", "check", **options).stdout

    def quickstart(self):
        self.run("python", shutil.copy(ROOT / "examples" / "quickstart.py", self.folder))

    def test(self, options):
        """Run `dualutils check` and the suite on the working tree."""
        path = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "backends")])}
        compiled = [] if "--fast" in options.pytest else ["--compile"]
        commands = [("dualutils", "check", *compiled), ("pytest", "-q", *PARALLEL, *options.pytest)]
        runs = [
            self.run("python", "-m", *x, cwd=ROOT, variables=path, check=False) for x in commands
        ]
        for done in runs:
            done.check_returncode()


def wheel(options):
    """A wheel with neither framework, then with JAX alone, then with both."""
    scratch = options.scratch
    environment = Environment(scratch / "wheel")
    # From a clone, so that nothing uncommitted or left from an earlier build gets in.
    subprocess.run(["git", "clone", "--quiet", ROOT, scratch / "source"], check=True)
    environment.run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", scratch / "source")
    (built,) = environment.folder.glob("dualutils-*.whl")
    environment.install(*PINNED, built)
    environment.check()
    environment.install(*PINNED, f"{built}[jax]")
    environment.check("jax")
    environment.install(*PINNED, f"{built}[torch,flax,examples]")
    environment.check("torch", "jax")
    environment.quickstart()


def git(options):
    """A git URL with torch alone, without Triton and with it; then with both frameworks."""
    environment = Environment(options.scratch / "git")
    # Older versions of pip refuse a URL with no host.
    url = f"git+file://localhost{ROOT.as_posix()}"
    environment.install(*PINNED, f"dualutils[torch] @ {url}")
    environment.run("python", "-m", "pip", "uninstall", "--quiet", "--yes", "triton")
    environment.check("torch")
    assert not environment.checks_the_kernels()
    if sys.platform == "linux":
        environment.install(*PINNED, "triton")
        assert environment.checks_the_kernels()
    environment.install(*PINNED, f"dualutils[torch,flax,examples] @ {url}")
    environment.quickstart()


def bounds():
    """The name and lower bound of all that the library and its users' extras require."""
    extras = PROJECT["optional-dependencies"]
    # gan-metrics needs torchvision, and has its own tests in `make test-peers`.
    wanted = [x for name in extras.keys() - {"dev", "gan-metrics"} for x in extras[name]]
    return dict(sorted(x.split(">=") for x in [*PROJECT["dependencies"], *wanted] if ">=" in x))


def newest(options):
    """The newest release of each requirement, on Python 3.12, which the newest jax needs."""
    environment = Environment(ROOT / ".venv-newest", os.environ.get("PYTHON312", "python3.12"))
    if options.install:
        # Flax 0.12.12 cannot import NNX on jax 0.12.2.
        wanted = [*bounds(), "jax!=0.12.2", "jaxlib!=0.12.2"]
        environment.install("--upgrade", *wanted, "--editable", f"{ROOT}[dev]")
    environment.test(options)


def lowest(options):
    """The lower bounds in pyproject.toml."""
    environment = Environment(ROOT / ".venv-lowest")
    if options.install:
        pins = [f"{name}=={version}" for name, version in bounds().items()]
        environment.install(*pins, "--editable", f"{ROOT}[dev]")
    environment.test(options)


def main(arguments):
    legs = {leg.__name__: leg for leg in (wheel, git, newest, lowest)}
    names = list(itertools.takewhile(lambda word: not word.startswith("-"), arguments))
    if unknown := set(names) - set(legs):
        sys.exit(f"unknown legs {sorted(unknown)}; choose from {list(legs)}")
    for_pytest = [word for word in arguments[len(names) :] if word != "--no-install"]
    results = {}
    for name in names or legs:
        with tempfile.TemporaryDirectory() as folder:
            try:
                legs[name](Options(Path(folder), "--no-install" not in arguments, for_pytest))
                results[name] = "passed"
            except (subprocess.CalledProcessError, AssertionError, FileNotFoundError) as error:
                results[name] = f"FAILED: {error}"
    print(*(f"{name}: {result}" for name, result in results.items()), sep="\n")
    return int(set(results.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
