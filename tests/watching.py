"""Looking at a cluster over and over, beside a test."""

import threading
from contextlib import contextmanager


@contextmanager
def looking(look, *, every):
    """Calls `look` from another thread, `every` so many seconds, for as long as the block runs."""
    stop = threading.Event()

    def repeat():
        while not stop.wait(every):
            look()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
