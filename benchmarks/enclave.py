"""A site whose one file holds several trials."""

import json
from pathlib import Path

import pandas as pd


def enclave(folder: Path, trials: dict[str, pd.DataFrame]) -> Path:
    """The folder to simulate, whose only site is called "enclave"."""
    site = folder / "enclave"
    site.mkdir(parents=True)
    rows = pd.concat([frame.assign(trial=name) for name, frame in trials.items()])
    rows.to_csv(site / "rows.csv", index=False)
    lines = ['name = "enclave"', "[data]", 'file = "rows.csv"', 'trial = "trial"', "[variables]"]
    lines += [f"{json.dumps(name)} = {{}}" for name in rows.columns.drop("trial")]
    (site / "site.toml").write_text("\n".join(lines))
    return folder
