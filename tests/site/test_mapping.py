"""A site's own names, codes and units give the same results as a clean file."""

import pandas as pd
import pytest

from simulated import analyse, trials

BY_AGE = {"method": "two-stage", "moderators": ["age", "sex"]}
MAPPED = """
name = "s00"
[data]
file = "people.csv"
id = "ID"
join = { file = "outcomes.csv", keep = { VISIT = ["last"] } }
[variables]
arm = { column = "GROUP", recode = { active = 1, placebo = 0 } }
y = { column = "SCORE", missing = [-99] }
age = { column = "MONTHS", multiply = 0.125 }
sex = { column = "GENDER", recode = { Female = "F", Male = "M" } }
"""


def test_renames_recodes_units_missing_codes_and_a_join(tmp_path):
    sites = trials([120, 150])
    frame = sites["s00"]
    frame.loc[:19, "y"] = None
    pd.DataFrame(
        {
            "ID": frame.index,
            "GROUP": frame.arm.map({1: "active", 0: "placebo"}),
            "MONTHS": frame.age * 8,
            "GENDER": frame.sex.map({"F": "Female", "M": "Male"}),
        }
    ).to_csv(tmp_path / "people.csv", index=False)
    last = pd.DataFrame({"ID": frame.index, "VISIT": "last", "SCORE": frame.y.fillna(-99)})
    visits = pd.concat([last.assign(VISIT="first", SCORE=0), last.iloc[::-1]])
    visits.to_csv(tmp_path / "outcomes.csv", index=False)
    (tmp_path / "site.toml").write_text(MAPPED)
    assert analyse(sites | {"s00": tmp_path}, **BY_AGE) == analyse(sites, **BY_AGE)


def test_a_file_that_holds_several_trials(tmp_path):
    sites = trials([120, 150, 90, 4])
    pd.concat(sites, names=["STUDY"]).reset_index("STUDY").to_csv(tmp_path / "all.csv", index=False)
    variables = "\n".join(f"{name} = {{}}" for name in sites["s00"])
    settings = (
        f'name = "enclave"\n[data]\nfile = "all.csv"\ntrial = "STUDY"\n[variables]\n{variables}'
    )
    (tmp_path / "site.toml").write_text(settings)
    together, apart = analyse(tmp_path, **BY_AGE), analyse(sites, **BY_AGE)
    assert together["sites_used"] == ["enclave"]
    assert together["trials"].keys() == apart["trials"].keys()
    for key, estimate in apart["estimates"].items():
        assert together["estimates"][key]["estimate"] == pytest.approx(
            estimate["estimate"],
            abs=0.1 * estimate["se"],  # the anchor's secret noise differs
        )
