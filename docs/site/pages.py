"""MkDocs hooks: the README as the first page, the reference, and the files that pages link to.

The build is strict, so each warning here fails it.
"""

import inspect
import json
import logging
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
PUBLIC_API = ROOT / "tests" / "data" / "public_api.txt"
# A link out of docs/, to an example or another file of the repository.
_OUTSIDE_LINK = re.compile(r"\]\(\.\./([^)#]+)(#[^)]*)?\)")

log = logging.getLogger("mkdocs.hooks.pages")


def public_names() -> list[str]:
    lines = PUBLIC_API.read_text().splitlines()
    return [line.partition("(")[0] for line in lines if line.startswith("dualutils.")]


def names_by_module() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in public_names():
        owner = name.rpartition(".")[0]
        is_member = inspect.isclass(pkgutil.resolve_name(owner))
        if not is_member and not inspect.ismodule(pkgutil.resolve_name(name)):
            found.setdefault(owner, []).append(name)
    return dict(sorted(found.items()))


def reference_entry(name: str) -> str:
    """It leaves out a constructor, or hooks of `Summed`, that the list of public names lacks."""
    value, lines = pkgutil.resolve_name(name), PUBLIC_API.read_text().splitlines()
    options: dict[str, Any] = {}
    if inspect.isclass(value) and name in lines:
        options["merge_init_into_class"] = False
    if hasattr(value, "terms") and f"{name}.terms" not in public_names():
        options["filters"] = ["!^_", "!^(zeros|terms|result)$"]
    return f"\n::: {name}\n" + (f"    options: {json.dumps(options)}\n" if options else "")


def first_page() -> str:
    """The README, with its links as they would be written from docs/."""
    text = re.sub(r"\]\((?!https?:|#)", "](../", (ROOT / "README.md").read_text())
    return text.replace("](../docs/", "](")


def linked_files() -> list[str]:
    texts = [first_page(), *(page.read_text() for page in (ROOT / "docs").glob("*.md"))]
    linked = {link[1] for text in texts for link in _OUTSIDE_LINK.finditer(text)}
    examples = {f"examples/{file.name}" for file in (ROOT / "examples").glob("*.py")}
    return sorted(path for path in (linked | examples) - {"README.md"} if (ROOT / path).is_file())


def site_path(path: str) -> str:
    """Source is shown as a page. Anything else is copied."""
    return f"files/{path}.md" if path.endswith(".py") else f"files/{path}"


def on_config(config: Any) -> None:
    examples = [path for path in linked_files() if re.fullmatch(r"examples/.*\.py", path)]
    config.nav[-1:-1] = [
        {"Reference": [{module: f"reference/{module}.md"} for module in names_by_module()]},
        {"Examples": [{Path(path).name: site_path(path)} for path in examples]},
    ]


def on_files(files: Files, config: Any) -> None:
    def add(path: str, text: str) -> None:
        files.append(File.generated(config, path, content=text))

    add("index.md", first_page())
    for module, names in names_by_module().items():
        entries = "".join(map(reference_entry, names))
        add(
            f"reference/{module}.md",
            f"# {module}\n\n{pkgutil.resolve_name(module).__doc__}\n{entries}",
        )
    for path in linked_files():
        if path.endswith(".py"):
            source = f"````python\n{(ROOT / path).read_text()}````"
            add(site_path(path), f"---\nsearch: {{exclude: true}}\n---\n# {path}\n\n{source}\n")
        elif path.endswith(".md"):
            add(site_path(path), (ROOT / path).read_text())
        else:
            files.append(File.generated(config, site_path(path), abs_src_path=str(ROOT / path)))
    for problem in undocumented():
        log.warning(problem)


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri == "tour.md":
        page.meta["hide"] = ["navigation", "toc"]  # Two scripts need the whole width.
    if "/" in page.file.src_uri:
        return markdown
    markdown = markdown.replace("](../README.md", "](index.md")
    return _OUTSIDE_LINK.sub(lambda link: f"]({site_path(link[1])})", markdown)


def undocumented() -> Iterator[str]:
    """Each public name without a docstring, and each argument that its docstring leaves out."""
    for name in public_names():
        value = pkgutil.resolve_name(name)
        if name.endswith("__") and not name.endswith("__call__"):
            continue
        text = value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)
        if not text or text.startswith(f"{name.rpartition('.')[2]}("):
            yield f"{name} has no docstring"
        elif inspect.isfunction(value) or inspect.isclass(value):
            if inspect.isclass(value):
                text += "".join(f"\n{x.__doc__}" for x in (value.__init__, *value.__mro__[1:-1]))
            for argument in arguments_of(name):
                if not re.search(
                    rf"^\s*\**{argument}( \(.*\))?:|`{argument}\b", text, re.MULTILINE
                ):
                    yield f"{name} does not say what {argument} is"


def arguments_of(name: str) -> list[str]:
    line = re.search(rf"^{re.escape(name)}\((.*)\)$", PUBLIC_API.read_text(), re.MULTILINE)
    if line is None or line[1] == "*args, **kwargs":  # A class without a constructor of its own.
        return []
    without_defaults = re.sub(r"\([^()]*\)", "", line[1])
    return re.findall(r"(?:^|, )\**([a-zA-Z]\w*)", without_defaults)
