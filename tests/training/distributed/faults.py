"""What goes wrong on rank 1. Each is called there before the job begins."""

import itertools
import os
import signal

from pawl.training.step import LocalBackprop


def die():
    _signal_in_third_pass(signal.SIGKILL, os.getpid())


def terminate_both(first_rank):
    _signal_in_third_pass(signal.SIGTERM, first_rank, os.getpid())


def _signal_in_third_pass(number, *processes):
    run, passes = LocalBackprop.forward_backward, itertools.count(1)

    def signalling(*arguments):
        for process in processes if next(passes) == 3 else ():
            os.kill(process, number)
        return run(*arguments)

    LocalBackprop.forward_backward = signalling
