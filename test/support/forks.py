"""Runs a function in a forked child."""

import multiprocessing
import warnings


def exit_code_of(function):
    """0 if it returns, 1 if it raises, and minus the signal if it is killed."""
    child = multiprocessing.get_context("fork").Process(target=function)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
        child.start()
    child.join()
    return child.exitcode
