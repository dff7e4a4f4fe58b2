"""A file with several rows for each person is refused, whatever its id is called."""

import numpy as np
import pandas as pd
import pytest

from simulated import plan, trial
from trialweave import InputError
from trialweave.running import read_plan
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.settings import Settings


def size(source, **options):
    parsed = read_plan(plan(a={"method": "two-stage", **options}))
    rows = parsed.analyses["a"].rows(parsed)
    if isinstance(source, pd.DataFrame):
        return len(Dataset.bare(source, [rows], None).cohort(rows, ""))
    return len(Dataset.read(source, Settings.read(source)).cohort(rows, ""))


def visits(name, first=True):
    """Of 150 people, 30 miss the last of three."""
    people = trial(150, 0).assign(age=np.random.default_rng(0).normal(60, 10, 150).round(2))
    people.insert(0 if first else 4, name, [f"P{number}" for number in range(150)])
    parts = [people.assign(visit=visit, y=people.y + visit) for visit in range(3)]
    return pd.concat(parts)[:-30].sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    ("name", "first", "moderators"),
    [
        ("subject", False, []),
        ("PTNO", False, ["age"]),
        ("Teilnehmer", True, []),
        ("Teilnehmer", True, ["sex"]),
        ("Teilnehmer", False, ["age"]),
    ],
)
def test_a_row_for_each_visit(name, first, moderators):
    with pytest.raises(InputError, match=r"several rows for each person.*\[cohort\]"):
        size(visits(name, first), moderators=moderators)
    assert size(visits(name, first), moderators=moderators, cohort={"visit": 1}) == 150
    assert size(visits(name, first), moderators=moderators, cluster=name) == 420


def test_an_id_that_site_toml_does_not_list(tmp_path):
    visits("Teilnehmer").to_csv(tmp_path / "a.csv", index=False)
    settings = 'name = "a"\n[data]\nfile = "a.csv"\n[variables]\narm = {}\ny = {}'
    (tmp_path / "site.toml").write_text(settings)
    with pytest.raises(InputError, match="duplicates of 'Teilnehmer'"):
        size(tmp_path)


@pytest.mark.parametrize("at_baseline", [np.nan, 0])
def test_a_raw_redcap_export_is_told_to_join_its_events(at_baseline):
    people = trial(60, 0).assign(record_id=range(60))
    export = pd.concat([people.assign(y=at_baseline), people[["record_id", "y"]]])
    with pytest.raises(InputError, match=r"'arm' and 'y' are on different rows.*`join`"):
        size(export)


@pytest.mark.parametrize("seed", range(5))
def test_centres_doses_and_ids_that_start_again_are_not_people(seed):
    people, random = trial(300, seed), np.random.default_rng(seed)
    columns = [
        ("centre", np.arange(300) // 3),
        ("id", np.arange(300) % 100),
        ("dose", people.arm * random.integers(1, 60, 300)),
        ("weight", random.normal(80, 3, 300).round(1)),
    ]
    for name, values in columns:
        frame = pd.concat([pd.DataFrame({name: values}), people.round({"age": 0})], axis=1)
        for moderators in [], ["age"], ["age", "sex"]:
            assert size(frame, moderators=moderators) == 300
