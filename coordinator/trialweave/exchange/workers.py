"""An object that lives in a process of its own, so that it has an interpreter's lock to itself.

The process is started afresh: a fork is unsafe beside threads, and multiprocessing's other start
methods would run the user's script again. It ends when its input closes, however its parent ended.
"""

import os
import pickle
import subprocess
import sys
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace
from typing import IO, Any, cast

from trialweave.memory import little_upkeep

# Processes fill the cores, and one thread gives the same last digits in each.
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
)


def child_settings() -> dict[str, str]:
    """Environment variables for a Python with one thread, which can import what this one can."""
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    return dict.fromkeys(_THREAD_VARIABLES, "1") | {"PYTHONPATH": paths}


class Worker:
    def __init__(self, resident: object) -> None:
        """`resident`, and whatever its methods take, give and raise, must be picklable."""
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # A thread waits for the interpreter's lock each time that it has emptied a pipe.
            pipesize=2**20,
            env=os.environ | child_settings(),
            # Ctrl-C is for the parent alone, which then closes this.
            start_new_session=True,
        )
        self._calls = cast(IO[bytes], self._process.stdin)
        self._outcomes = cast(IO[bytes], self._process.stdout)
        self._caller = ThreadPoolExecutor(1)
        self._moved_in = self._caller.submit(_send, _packed(resident), self._calls)

    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        return self._caller.submit(self._call, _packed((method, arguments)))

    def close(self) -> None:
        self._process.kill()
        self._caller.shutdown(cancel_futures=True)
        with suppress(OSError), self._process:
            pass  # leaving the block closes the pipes and collects the process

    def _call(self, call: list[bytes]) -> Any:
        try:
            self._moved_in.result()
            _send(call, self._calls)
            value, error = pickle.load(self._outcomes)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise ChildProcessError(
                "A process of simulated sites has ended, perhaps for lack of memory. "
                "Run the same command again to carry on."
            ) from None
        if error:
            raise error
        return value


def _packed(message: object) -> list[bytes]:
    """In the thread that owns it, which would otherwise change it while it is being read.

    In pieces, so that a large envelope is not copied.
    """
    pieces: list[bytes] = []
    pickle.dump(message, SimpleNamespace(write=pieces.append), protocol=4)
    return pieces


def _send(message: list[bytes], pipe: IO[bytes]) -> None:
    pipe.writelines(message)
    pipe.flush()


def _serve(calls: IO[bytes], outcomes: IO[bytes]) -> None:
    resident = pickle.load(calls)

    def answer(method: str, arguments: tuple[Any, ...]) -> None:
        try:
            _send(_packed((getattr(resident, method)(*arguments), None)), outcomes)
        except Exception as error:
            error.add_note(traceback.format_exc())
            _send(_packed((None, error)), outcomes)

    # The work has another thread, so that this one sees the input close even in the middle of it.
    worker = ThreadPoolExecutor(1)
    while True:
        worker.submit(answer, *pickle.load(calls))


if __name__ == "__main__":
    # Whatever a library prints must stay out of the pipe.
    private_output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with little_upkeep(), suppress(EOFError, pickle.UnpicklingError):
        _serve(sys.stdin.buffer, private_output)
    os._exit(0)
