"""The annotations check something: users' calls, and every backend's hooks."""

import ast
import re
import subprocess
import sys

import pytest

from support.processes import ROOT

RENAMED = {"dualutils_jax/storage.py": "fetch", "dualutils_torch/vision.py": "max_pool"}


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    """What mypy says of the sample, and of the backends with two hooks renamed."""
    shadows = []
    for file, hook in RENAMED.items():
        original, renamed = ROOT / "backends" / file, tmp_path_factory.mktemp("hooks") / "hooks.py"
        renamed.write_text(original.read_text().replace(f"def {hook}(", f"def old_{hook}("))
        shadows += ["--shadow-file", original.relative_to(ROOT), renamed]
    files = ["tests/core/typed_usage.py", "backends/conformance.py"]
    # A cache of its own, so that the renamed hooks leave no trace in that of `make lint`.
    command = [sys.executable, "-m", "mypy", "--cache-dir=.mypy_cache/tests", *shadows, *files]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "checked 2 source files" in done.stdout, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_user_code_is_typed_as_it_runs(findings):
    assert [line for line in findings.splitlines() if "typed_usage" in line] == []


@pytest.mark.slow
@pytest.mark.parametrize("hook", RENAMED.values())
def test_a_renamed_hook_is_an_error(findings, hook):
    assert re.search(rf"conformance.py:\d+: note: +{hook}$", findings, re.MULTILINE), findings


def test_every_hook_module_that_is_loaded_is_checked():
    source = "".join(file.read_text() for file in (ROOT / "dualutils").rglob("*.py"))
    parts = set(re.findall(r'load_hooks\(.*, "(\w+)"\)', source))
    present = {
        f"{file.parent.name}.{file.stem}"
        for file in (ROOT / "backends").glob("*/*.py")
        if file.stem in parts
    }
    lists = ast.walk(ast.parse((ROOT / "backends" / "conformance.py").read_text()))
    checked = {ast.unparse(x) for node in lists if isinstance(node, ast.List) for x in node.elts}
    assert len(present) > 10
    assert present <= checked
