"""The gate's share of a run's CPU time.

taskset -c 0 python benchmarks/gate_cost.py PLAN SITES

One core keeps the sites in this process, where their time can be counted.

The gate's time is all that sites spend on approving and answering, less what it takes to read
their files and to compute the operations: keys, envelopes, row sets, checks and the ledger.
Start-up and the report count towards the run, as they do for a user.
"""

import sys
import threading
import time
from collections import Counter
from functools import wraps
from tempfile import TemporaryDirectory

import trialweave
from trialweave_site import simulated
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.operations.context import Context
from trialweave_site.release import gate

spent = Counter()
_thread = threading.local()


def charged(function, account):
    """Charge a function's CPU time to an account, less that of charged functions inside it."""

    @wraps(function)
    def timed(*arguments, **keywords):
        outer, _thread.inner, start = getattr(_thread, "inner", 0), 0, time.thread_time()
        try:
            return function(*arguments, **keywords)
        finally:
            took = time.thread_time() - start
            spent[account] += took - _thread.inner
            _thread.inner = outer + took

    return timed


if __name__ == "__main__":
    for owner, name in [(simulated, "approve"), (simulated, "set_up"), (gate.Gate, "handle")]:
        setattr(owner, name, charged(getattr(owner, name), "gate"))
    for owner, name in [(Dataset, "cohort"), (Context, "remember")]:
        setattr(owner, name, charged(getattr(owner, name), "work"))
    find = charged(gate.computation, "work")
    gate.computation = lambda operation: charged(find(operation), "work")
    with TemporaryDirectory() as out:
        trialweave.run(sys.argv[1], local=sys.argv[2], out=out)
    whole = time.process_time()
    print(f"gate {spent['gate']:.2f} s of {whole:.2f} s: {spent['gate'] / whole:.1%}")
