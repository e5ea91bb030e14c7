"""The manual's code runs, and its links lead somewhere.

A page's Python blocks run in order, in one namespace and an empty folder. A block that needs
something absent here follows a `<!-- not run: why -->` line, and is only compiled.
"""

import re
from pathlib import Path

import pytest

from support.runner import assert_identical
from support.versions import at_least

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: .+? -->\n+)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def _ids(page):
    return page.name


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=_ids)
@pytest.mark.slow
def test_code_runs(page, tmp_path, monkeypatch):
    if page.name in ("flax.md", "tour.md") and not at_least("flax", "0.11"):
        pytest.skip("the page uses newer spellings of JAX, Flax and optax")
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        # Padded, so that a traceback shows the page's own line numbers.
        source = "\n" * text.count("\n", 0, block.start(2)) + block[2]
        code = compile(source, str(page), "exec")
        if not block[1]:
            exec(code, names)


@pytest.mark.slow
def test_the_tour_s_torch_loop_resumes_exactly(tmp_path, monkeypatch):
    shared, loop, _ = (block[2] for block in BLOCK.finditer((ROOT / "docs/tour.md").read_text()))
    whole = shared.replace("1280, 64, 30", "1280, 64, 8") + loop
    stopped = whole.replace("run.steps(batches)", "run.steps(batches, total=125)")
    runs = []
    for folder, source in [("whole", whole), ("parts", stopped), ("parts", whole)]:
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        runs.append({})
        exec(source, runs[-1])
    assert [names["run"].step for names in runs] == [160, 125, 160]
    assert "Resumed from step_00000125" in Path("runs/torch/log.txt").read_text()
    assert_identical(runs[2]["model"].state_dict(), runs[0]["model"].state_dict())


@pytest.mark.parametrize("page", PAGES, ids=_ids)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
