"""Catching a CPU kernel's stray accesses. A fault ends a forked child, not the tests."""

import faulthandler
from unittest import mock

from support.forks import exit_code_of

from scaledmm.ir.control import when
from scaledmm.ir.dispatch import Buffer
from scaledmm.ir.values import as_value, create


def sanitised():
    """In what is compiled inside this, an access to an argument, a temporary or the stack traps unless it is within."""

    def checked(buffer, at, count):
        at = as_value(at)
        when((at < 0) | (at + count > buffer.size), lambda: create("llvm.intr.trap") and None)
        return [buffer.memref, at]

    return mock.patch.object(Buffer, "_place", checked)


def exit_status(model, batches):
    def run():
        faulthandler.disable()  # a planted fault would print a traceback
        for inputs in batches:
            model(*inputs)

    return exit_code_of(run)
