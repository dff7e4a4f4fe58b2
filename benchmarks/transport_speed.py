"""The whole command's time for a trial of 600 and a target of 50,000, start-up and report included.

python benchmarks/transport_speed.py
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from transport_coverage import Design, rugged, skewed, waves

_RUN = "import sys, json, trialweave as t; t.run(json.loads(sys.argv[1]), local='sites', out='out')"


def main() -> None:
    design = Design(rugged, skewed, waves, n=600, n_target=50_000)
    sites = design.sites(np.random.default_rng(0))
    plan = json.dumps(design.plan(list(sites["target"]), seed=1))
    with TemporaryDirectory() as folder:
        Path(folder, "sites").mkdir()
        for name, frame in sites.items():
            frame.round(3).to_csv(Path(folder, "sites", f"{name}.csv"), index=False)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", _RUN, plan], cwd=folder, check=True)
        wall, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        results = json.loads(Path(folder, "out", "results.json").read_text())
    status, cpu = results["analyses"]["default"]["status"], usage.ru_utime + usage.ru_stime
    print(f"{status} in {results['rounds']} rounds: {cpu:.1f} CPU s, {wall:.1f} s on the clock")


if __name__ == "__main__":
    main()
