"""Handler factories, in a module that the sites' processes can import."""

import ctypes
import json
import os
import sys
import time

SECRET = "patient 17 weighs 93 kg"


def obedient(name):
    """A site that acts on a few commands, and otherwise returns its name and the payload."""

    def handle(payload):
        command, _, argument = payload.partition(b" ")
        match command:
            case b"raise":
                raise ValueError(SECRET)
            case b"die":
                os._exit(1)
            case b"print":
                print("chatter", flush=True)
            case b"sleep":
                time.sleep(float(argument))
            case b"block":
                # A call through PyDLL keeps the interpreter's lock, as compiled kernels do.
                ctypes.PyDLL(None).sleep(int(argument))
            case b"inflate":
                return bytes(int(argument))
            case b"describe":
                return json.dumps(
                    {
                        "process": os.getpid(),
                        "threads": os.environ["OPENBLAS_NUM_THREADS"],
                        "modules": list(sys.modules),
                    }
                ).encode()
        return name.encode() + b":" + payload

    return handle


def summing(frame):
    return lambda column: str(frame[column.decode()].sum()).encode()


def broken():
    raise ValueError("the data cannot be read")
