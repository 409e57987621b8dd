"""Lets jobs take turns on the machine, so that each pair of turns sees it at the same speed."""

import signal
import time

_SECONDS = 3


def mean_step_in_a_turn(send_signal, times_of_steps):
    """Wakes a stopped job for one turn, and gives the mean of the steps that lie wholly within it."""
    began = time.time()
    send_signal(signal.SIGCONT)
    time.sleep(_SECONDS)
    send_signal(signal.SIGSTOP)
    times = [each for each in times_of_steps() if each > began]
    return (times[-1] - times[0]) / (len(times) - 1)
