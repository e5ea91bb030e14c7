import concurrent.futures
import signal

import pytest

import dualutils as du
from support.processes import run_python


@pytest.fixture(autouse=True)
def earlier():
    """The signals that reached the handlers from before, so that none can end the tests."""
    seen, numbers = [], (signal.SIGTERM, signal.SIGUSR1)
    originals = [signal.signal(number, lambda n, _: seen.append(n)) for number in numbers]
    yield seen
    for number, handler in zip(numbers, originals, strict=True):
        signal.signal(number, handler)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_sets_the_flag_for_good_and_the_handler_is_put_back(earlier, number):
    with du.run.Preemption() as preemption:
        assert preemption.requested() is preemption.requested(collective=True) is False
        for _ in range(2):
            signal.raise_signal(number)
            assert preemption.requested() is preemption.requested(collective=True) is True
    assert (earlier, preemption.requested()) == ([], True)
    signal.raise_signal(number)
    assert earlier == [number]


def test_other_signals_are_left_alone_and_an_error_puts_the_handler_back(earlier):
    def fail():
        with du.run.Preemption([signal.SIGUSR1]) as preemption:
            signal.raise_signal(signal.SIGTERM)
            raise KeyError(preemption.requested())

    with pytest.raises(KeyError, match="False"):
        fail()
    signal.raise_signal(signal.SIGUSR1)
    assert earlier == [signal.SIGTERM, signal.SIGUSR1]


def test_misuse_is_named():
    for signals in (signal.SIGTERM, ["SIGTERM"], [], [signal.SIGKILL]):
        with pytest.raises((TypeError, ValueError), match="signals must be"):
            du.run.Preemption(signals)
    with pytest.raises(RuntimeError, match="with Preemption"):
        du.run.Preemption().requested()
    with du.run.Preemption() as preemption, pytest.raises(RuntimeError, match="already"):
        preemption.__enter__()
    with concurrent.futures.ThreadPoolExecutor() as pool, pytest.raises(RuntimeError, match="main"):
        pool.submit(du.run.Preemption().__enter__).result()


FORKED = """
import multiprocessing, os, signal, time, dualutils as du
context = multiprocessing.get_context("fork")
alive = context.Event()

def child():
    signal.raise_signal(signal.SIGUSR1)
    alive.set()
    for _ in range(600):
        time.sleep(0.1)

with du.run.Preemption() as preemption:
    (process := context.Process(target=child)).start()
    assert alive.wait(60)
    process.terminate()
    process.join()
    print(process.exitcode, preemption.requested())
"""


@pytest.mark.slow
def test_a_forked_child_survives_the_warning_but_can_be_terminated():
    assert run_python("-c", FORKED) == "-15 False\n"
