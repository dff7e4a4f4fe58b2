"""The start of a loopback federation's process: it calls its parent, then runs MODULE's `serve`.

Started as `python -m trialweave_site.serve.child MODULE`, with the parent's address and key on
standard input. It connects before importing anything slow, so that the parent need not wait.
"""

import os
import pickle
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Client

if __name__ == "__main__":
    # Either error means that the parent has gone, which is the signal to stop.
    with suppress(EOFError, ConnectionError):
        address, key = pickle.load(sys.stdin.buffer)
        os.write(1, b"calling\n")
        # Nobody reads whatever a library prints.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        parent = Client(address, authkey=key)
        import_module(sys.argv[1]).serve(parent)
