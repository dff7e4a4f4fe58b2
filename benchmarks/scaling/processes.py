"""Running a command under limits, and what all its processes use together."""

import os
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

_SAMPLING_SECONDS = 0.1


def measure(command, folder: Path, seconds, memory, environment):
    """Status, wall and CPU seconds, and peak bytes. Its output goes to files in its folder."""
    with (folder / "stdout").open("wb") as out, (folder / "stderr").open("wb") as err:
        start = time.perf_counter()
        child = subprocess.Popen(
            command, cwd=folder, stdout=out, stderr=err, env=os.environ | environment
        )
    figures, ended = {"status": "ok", "memory": 0}, threading.Event()
    root = psutil.Process(child.pid)

    def watch():
        while not ended.wait(_SAMPLING_SECONDS):
            with suppress(psutil.Error):
                tree = [root, *root.children(recursive=True)]
                # The proportional size counts a page once, however many processes share it.
                held = sum(each.memory_full_info().pss for each in tree) if tree[1:] else 0
                figures["memory"] = max(figures["memory"], held, root.memory_info().rss)
                if time.perf_counter() - start > seconds:
                    figures["status"] = f"over {seconds:g} s"
                elif figures["memory"] > memory:
                    figures["status"] = f"over {memory / 1e9:g} GB"
                if figures["status"] != "ok":
                    for each in tree:
                        with suppress(psutil.NoSuchProcess):
                            each.kill()
                    return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    _, status, usage = os.wait4(child.pid, 0)
    figures |= {"wall": time.perf_counter() - start, "cpu": usage.ru_utime + usage.ru_stime}
    child.returncode = os.waitstatus_to_exitcode(status)
    ended.set()
    watcher.join()
    # Sampling can miss a short peak, which the kernel records for the largest process.
    figures["memory"] = max(figures["memory"], usage.ru_maxrss * 1024)
    if child.returncode and figures["status"] == "ok":
        said = (folder / "stderr").read_text().strip().splitlines()
        figures |= {"status": "failed", "error": said[-1] if said else f"exit {child.returncode}"}
    return figures
