"""Turn each plus or minus that a utility's cases execute, and see whether the cases then fail.

    python tests/parity_tools/wrong_signs.py [--all]

It prints JSON: for each topic, the signs that gave a wrong value, a crash, or a pass. Without
--all it stops at a topic's first wrong value. Each trial runs in a fork, and no file changes.
Only NumPy runs, so that no other backend's disagreement can be what finds the fault.
"""

import ast
import collections
import contextlib
import gc
import json
import multiprocessing
import signal
import sys
import types
import warnings
from pathlib import Path

import numpy as np

import dualutils as du
from dualutils._cli.check.catalogue import all_cases

PACKAGE = Path(du.__file__).parent
TURNED = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.USub: ast.UAdd}
CASES = [case for case in all_cases() if case.runs_on("numpy")]
TOPICS = sorted({case.utility.split(".")[0] for case in CASES if "." in case.utility})


def in_fork(function, *arguments):
    """The function's result, or None if it died."""
    results, sender = multiprocessing.Pipe(duplex=False)

    def run():
        signal.alarm(20)  # A wrong sign may make a loop endless.
        warnings.simplefilter("ignore")
        sender.send(function(*arguments))

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    sender.close()
    with contextlib.closing(results), contextlib.suppress(EOFError):
        return results.recv()
    return None


def lines_run(topic):
    """For each line of the topic that runs, by file and number, the cases that run it."""
    folders = str(PACKAGE / topic), str(PACKAGE / "_core" / topic)
    lines = collections.defaultdict(set)

    def trace(frame, event, argument):
        if frame.f_code.co_filename.startswith(folders):
            lines[frame.f_code.co_filename, frame.f_lineno].add(number)
            return trace
        return None

    sys.settrace(trace)
    for number, case in enumerate(CASES):  # noqa: B007
        if case.utility.startswith(f"{topic}."):
            assert case.run("numpy", np.zeros(1)).problem is None, case.utility
    return dict(lines)


def signs(tree):
    nodes = [node for node in ast.walk(tree) if type(getattr(node, "op", None)) in TURNED]
    return [node for node in nodes if not isinstance(getattr(node, "operand", None), ast.Constant)]


def codes(code):
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from codes(each)


def outcome_with_turned(functions, file, source, position, numbers):
    node = signs(tree := ast.parse(source))[position]
    node.op = TURNED[type(node.op)]()
    changed = {(x.co_qualname, x.co_firstlineno): x for x in codes(compile(tree, file, "exec"))}
    for function in functions:
        if (old := function.__code__).co_filename == file and old.co_name != "<lambda>":
            function.__code__ = changed[old.co_qualname, old.co_firstlineno]
    outcomes = [CASES[number].run("numpy", np.zeros(1)) for number in sorted(numbers)]
    errors = [error for error, problem in outcomes if problem]
    return "passed" if not errors else "wrong" if np.isfinite(errors).any() else "crashed"


def trials(topic):
    getattr(du, topic)  # Its functions must exist before the forks.
    lines = in_fork(lines_run, topic)
    functions = [x for x in gc.get_objects() if type(x) is types.FunctionType]
    for file in sorted({file for file, _ in lines}):
        for position, node in enumerate(signs(ast.parse(source := Path(file).read_text()))):
            if numbers := lines.get((file, node.lineno)):
                outcome = in_fork(outcome_with_turned, functions, file, source, position, numbers)
                place = f"{Path(file).relative_to(PACKAGE)}:{node.lineno}"
                yield outcome or "crashed", f"{place} {ast.unparse(node)}"


if __name__ == "__main__":
    found = {}
    for topic in TOPICS:
        found[topic] = {"wrong": [], "crashed": [], "passed": []}
        for outcome, sign in trials(topic):
            found[topic][outcome].append(sign)
            # A checkpoint's signs are all in offsets, where a wrong one raises.
            enough = outcome == ("crashed" if topic == "checkpoint" else "wrong")
            if enough and "--all" not in sys.argv:
                break
    print(json.dumps(found, indent=1))
