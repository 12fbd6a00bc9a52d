"""Keeping Ctrl-C from being lost."""

import _thread
import signal
import sys
import threading


def resend_dropped_interrupts() -> None:
    """Python only prints what a finaliser or a callback of the collector raises, and JAX and llvmlite have many."""
    show, main_thread = sys.unraisablehook, threading.main_thread().ident or 0

    def hook(dropped: "sys.UnraisableHookArgs") -> None:
        if not isinstance(dropped.exc_value, KeyboardInterrupt) or sys.is_finalizing():
            show(dropped)
        else:
            # It must arrive after this hook has returned, so another thread sends it, and nothing waits for that one.
            _thread.start_new_thread(signal.pthread_kill, (main_thread, signal.SIGINT))

    sys.unraisablehook = hook
