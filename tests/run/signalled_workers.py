"""A job that signals all of its own processes, as a scheduler does. It must lead its group."""

import itertools
import os
import signal
import subprocess

import dualutils as du
from dualutils.torch import TrainSampler

SIGNALS = signal.SIGTERM, signal.SIGUSR1


class Programs:
    """Each sample is the status of a program that was sent a signal."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        program = subprocess.Popen(["sleep", "60"], start_new_session=True)
        program.send_signal(SIGNALS[index])
        return program.wait(30)


def signal_the_job():
    for number in SIGNALS:
        os.killpg(os.getpid(), number)


if __name__ == "__main__":
    unfinished = []  # Python must still be able to end their workers as it exits.
    for method in ("fork", "spawn", "forkserver"):
        loader = TrainSampler(Programs(), 2).loader(num_workers=1, multiprocessing_context=method)
        with du.run.Preemption() as preemption:
            unfinished.append(batches := iter(loader))
            for _ in range(2):  # The worker is still starting, and then it is at work.
                signal_the_job()
                # A program that was just starting may have had the job's signal as well.
                *_, (statuses, indices) = itertools.islice(batches, 5)
                assert statuses.tolist() == [-SIGNALS[index] for index in indices]
            assert preemption.requested()
        print(method)
