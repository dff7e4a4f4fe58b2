"""Run the Dockerfile's build stage in an empty folder, then the demo from what it installed.

    python benchmarks/image_steps.py

It needs no Docker engine, and so says nothing of the base image or of the second stage.
"""

import shutil
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]


def build(folder: Path) -> None:
    stage = (ROOT / "Dockerfile").read_text().split("FROM ")[1]
    for instruction, _, rest in (line.partition(" ") for line in stage.splitlines()):
        if instruction == "RUN":
            subprocess.run(rest, shell=True, cwd=folder, check=True)
        elif instruction == "COPY":
            *sources, target = rest.split()
            for source in (ROOT / name for name in sources):
                (shutil.copytree if source.is_dir() else shutil.copy)(source, folder / target)


def keep_only_the_environment(folder: Path) -> None:
    for path in set(folder.iterdir()) - {folder / ".venv"}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        folder, started = Path(scratch), time.monotonic()
        build(folder)
        keep_only_the_environment(folder)
        megabytes = sum(path.lstat().st_size for path in folder.rglob("*")) / 1e6
        print(f"Installed {megabytes:.0f} MB in {time.monotonic() - started:.0f} s", flush=True)
        program, demo = folder / ".venv/bin/trialweave", folder / "demo"
        subprocess.run([program, "demo", "--over", "flower", "--out", demo], check=True)
        compose = ["federation", "compose", demo / "plan.toml", "--local", demo / "sites"]
        subprocess.run([program, *compose, "--source", ROOT], cwd=folder, check=True)
