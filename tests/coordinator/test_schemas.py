"""An editor that follows the schemas accepts what trialweave does, and flags common slips."""

import json
import re
import tomllib
from functools import cache
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from commandline import PLAN, trialweave, trialweave_site

ROOT = Path(__file__).parents[2]
PLANS = [*sorted(ROOT.glob("examples/*.toml")), ROOT / "coordinator/trialweave/demo/plan.toml"]
SITE = """
name = "leeds"
[data]
file = "adsl.xpt"
id = "USUBJID"
join = { file = "adtte.xpt", keep = { PARAMCD = "OS", AVAL = { min = 0 } } }
[variables]
WEIGHT = { column = "WT_LB", multiply = 0.45, unit = "kg", missing = 999 }
"""


@cache
def validator(kind):
    schema = json.loads({"plan": trialweave, "site": trialweave_site}[kind]("schema").out)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.mark.parametrize("path", PLANS, ids=lambda path: path.name)
def test_every_example_is_valid(path):
    validator("plan").validate(tomllib.loads(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize(
    "line", ['adjust = "sex"', 'measure = "odds-ratio"', 'trial_moderators = ["age"]']
)
def test_short_forms_are_valid(line):
    validator("plan").validate(tomllib.loads(PLAN + line))


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("plan", "moderators", "moderaters"),
        ("plan", "two-stage", "three-stage"),
        ("plan", "two-stage", "cate"),
        ("plan", "control = 0", ""),
        ("plan", "control = 0", "control = []"),
        ("plan", "control = 0", "control = 0\nprobability = 2"),
        ("plan", "scale = 10", 'scale = "ten"'),
        ("plan", '"continuous"', '"numeric"'),
        ("plan", "[analyses.by_age]", "[analyses.by_age]\npublished = {}"),
        ("site", 'name = "leeds"', ""),
        ("site", 'name = "leeds"', 'name = "leeds"\npolicy = "open"'),
        ("site", "multiply", "times"),
        ("site", "min", "least"),
    ],
)
def test_slips_are_flagged(kind, old, new):
    text = {"plan": PLAN, "site": SITE}[kind]
    assert validator(kind).is_valid(tomllib.loads(text))
    assert not validator(kind).is_valid(tomllib.loads(text.replace(old, new)))


@pytest.mark.parametrize("kind", ["plan", "site"])
def test_every_key_is_described(kind):
    schema = validator(kind).schema
    tables = {"": schema, **schema["$defs"]}
    bare = [
        f"{table}.{key}"
        for table, described in tables.items()
        for key, value in described.get("properties", {}).items()
        if not value.keys() & {"description", "$ref", "const"}
    ]
    assert not bare


def test_drafts_name_a_schema_beside_them(tmp_path):
    (tmp_path / "a.csv").write_text("arm,y\n" + "".join(f"{n % 2},{n}\n" for n in range(20)))
    assert trialweave("init", tmp_path, "--out", tmp_path / "my plan.toml").status == 0
    assert trialweave_site("init", "--site", tmp_path, "--data", tmp_path / "a.csv").status == 0
    for name, kind in [("my plan.toml", "plan"), ("site.toml", "site")]:
        text = (tmp_path / name).read_text(encoding="utf-8")
        beside = tmp_path / re.match(r"#:schema (\S+)\n", text)[1].replace("%20", " ")
        assert json.loads(beside.read_text()) == validator(kind).schema
        validator(kind).validate(tomllib.loads(text))
