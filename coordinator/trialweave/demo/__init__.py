"""Four synthetic trials of two antidepressants, and a synthetic clinic to carry them to.

The sizes, entry criteria and outcome are shaped like published trials of major depression, but
every row and effect is made up. The new drug does relatively better in older and sicker people.
"""

from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd

from trialweave_protocol.errors import InputError

# Size, mean age, the least MADRS score at entry, and the trial's own shift of the effect.
_TRIALS = {
    "trial_a": (575, 43, 22, 0.4),
    "trial_b": (436, 46, 26, -0.5),
    "trial_c": (418, 42, 26, 0.2),
    "trial_d": (418, 48, 26, -0.1),
}
_CLINIC = 3000

KEY = "demo"  # the trials are synthetic, so anyone may redraw their noise


def write_demo(folder: Path) -> tuple[Path, Path]:
    """Write the plan, the sites' files and some profiles; return the plan and the sites' folder."""
    random = np.random.default_rng(2024)
    frames = {f"sites/{name}.csv": _trial(random, *design) for name, design in _TRIALS.items()}
    frames["sites/clinic.csv"] = _people(random, _CLINIC, mean_age=51, least_score=26)
    frames["profiles.csv"] = _people(random, 5, mean_age=50, least_score=26)
    for name in _TRIALS:
        frames[f"sites/{name}.csv"] = _with_stopping(random, frames[f"sites/{name}.csv"])
    texts = {name: frame.to_csv(index=False, lineterminator="\n") for name, frame in frames.items()}
    texts["plan.toml"] = (files(__name__) / "plan.toml").read_text(encoding="utf-8")
    for name, text in texts.items():
        if (folder / name).exists() and (folder / name).read_bytes() != text.encode():
            raise InputError(f"{folder / name} is not the demo's own. Choose another --out.")
    (folder / "sites").mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode())
    return folder / "plan.toml", folder / "sites"


def _people(random: np.random.Generator, n: int, mean_age: int, least_score: int) -> pd.DataFrame:
    ages = random.normal(mean_age, 12.5, 2 * n + 20).round()
    female = random.random(n) < 0.68
    return pd.DataFrame(
        {
            "age": ages[(ages >= 18) & (ages <= 75)][:n].astype(int),
            "sex": np.where(female, "female", "male"),
            "smoker": np.where(random.random(n) < 0.3, "yes", "no"),
            "weight": (random.lognormal(np.log(88), 0.2, n) - 11 * female).round(1),
            "madrs": least_score + random.negative_binomial(4, 0.4, n),
        }
    )


def _trial(
    random: np.random.Generator, n: int, mean_age: int, least_score: int, shift: float
) -> pd.DataFrame:
    people = _people(random, n, mean_age, least_score)
    treated = random.permutation(n) % 2 == 0
    effect = 0.5 + shift - 0.17 * (people.age - 45) - 0.2 * (people.madrs - 31)
    course = -15 - 0.45 * (people.madrs - 31) + 0.05 * (people.age - 45) + random.normal(0, 8, n)
    change = np.maximum(course + treated * effect, -people.madrs).round()
    return people.assign(
        drug=np.where(treated, "new", "standard"),
        madrs_change=change.mask(random.random(n) < 0.04).astype("Int64"),
    )


def _with_stopping(random: np.random.Generator, trial: pd.DataFrame) -> pd.DataFrame:
    """A time to event: the weeks on the drug, in a year or so of follow-up."""
    hazard = np.exp(-0.35 * (trial.drug == "new") + 0.02 * (trial.madrs - 31)) / 70
    stops, leaves = random.exponential(1 / hazard), random.uniform(40, 60, len(trial))
    return trial.assign(
        weeks=np.ceil(np.minimum(stops, leaves)).astype(int),
        stopped=np.where(stops < leaves, "yes", "no"),
    )
