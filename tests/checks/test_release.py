"""The description behind the checks costs no round, and shows nobody."""

import numpy as np
import pytest

import trialweave
from consortium import Consortium, numbers_in
from simulated import COVARIATES, plan, trial, trials
from trialweave.checking import examine_locally
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.operations.characterise import Characterise
from trialweave_site.operations import characterise

BY_AGE = {"method": "two-stage", "moderators": "age", "adjust": "sex"}
SITES = trials([200, 150, 180, 6, 3, 5])
RARE = COVARIATES | {"hiv": {"type": "category", "levels": ["no", "yes"]}}


def told(folder, frames, options=BY_AGE, **variables):
    """Each site's answer. Sites have their own secrets, so copies of one file show the noise."""
    sites = Consortium(folder, {f"s{place}": frame for place, frame in enumerate(frames)})
    sites.approve(plan(a=options, **variables))
    return [sites.answer(name, Characterise(rows=sites.rows("a"))) for name in sites.sites]


def test_it_adds_no_round_and_small_trials_release_nothing_in_the_clear(monkeypatch):
    results = trialweave.run(plan(a=BY_AGE), local=SITES)
    released = results.releases()
    small = released[released.site.isin(["s03", "s04", "s05"]) & (released.answers > 0)]
    assert "characterise-small" in set(small.operation)
    assert small[small.operation != "standing"].masked.all()
    monkeypatch.setattr("trialweave_protocol.plan.checks_of", lambda permits: [])
    without = trialweave.run(plan(a=BY_AGE), local=SITES)
    assert results.rounds == without.rounds
    assert results.to_dict()["analyses"] == without.to_dict()["analyses"]


@pytest.mark.parametrize("fault", [Refusal(Code.DECLINED), RuntimeError()])
def test_a_refusal_of_it_fails_nothing(monkeypatch, fault):
    def refuse(*_):
        raise fault

    expected = trialweave.run(plan(a=BY_AGE), local=SITES).to_dict()["analyses"]
    monkeypatch.setattr(characterise, "characterise", refuse)
    monkeypatch.setattr(characterise, "characterise_small", refuse)
    results = trialweave.run(plan(a=BY_AGE), local=SITES)
    assert results.to_dict()["analyses"] == expected
    assert list(results.checks["a"].unchecked) == list(SITES)


def test_nothing_in_an_answer_can_confirm_a_guess_at_the_rows(tmp_path):
    """A hash would be the same wherever the same rows are, and so would any exact figure."""
    answers = told(tmp_path, [trial(400, 3, binary=True)] * 12, binary=True)
    dumped = [each.model_dump(mode="json") for each in answers]
    assert (np.ptp([numbers_in(each) for each in dumped], axis=0) > 0).all()

    def texts(value):
        inner = value.values() if isinstance(value, dict) else value
        return any(map(texts, inner)) if isinstance(value, dict | list) else isinstance(value, str)

    assert not texts(dumped)


def test_an_answer_has_the_same_form_with_nobody_or_a_few_at_a_level(tmp_path):
    counts = np.arange(40) % 5
    frames = [trial(200, 1).assign(hiv=np.where(np.arange(200) < k, "yes", "no")) for k in counts]
    answers = told(tmp_path, frames, {"method": "cate"}, covariates=RARE)
    assert {tuple(each.links) for each in answers} == {("age", "sex")}
    assert len({len(numbers_in(each.model_dump(mode="json"))) for each in answers}) == 1
    guesses = np.clip([sum(arm.levels["hiv"][0] for arm in a.arms) for a in answers], 0, 4)
    assert np.mean(guesses == counts) < 0.55


def test_no_finding_names_the_sites_where_a_few_people_are_unusual():
    ranged = RARE | {"age": COVARIATES["age"] | {"range": [10, 110]}}
    sites = {}
    for few in range(4):
        frame = trial(100, few).assign(hiv=np.where(np.arange(100) < few, "yes", "no"))
        sites[f"s{few}"] = frame.assign(age=frame.age.mask(frame.index < min(few, 2), 111))
    whole = plan(covariates=ranged, a={"method": "cate"})
    assert not examine_locally(whole, sites, "standard")["a"].findings
    [exact] = examine_locally(whole, sites, "open")["a"].findings
    assert exact.trials == ["s1", "s2", "s3"]


@pytest.mark.parametrize(
    ("n", "binary", "links", "spread"),
    [(38, True, 0, 0), (38, False, 0, 0), (70, True, 1, 0), (130, False, 0, 1), (300, False, 2, 1)],
)
def test_one_figure_about_the_outcome_leaves_for_40_people(tmp_path, n, binary, links, spread):
    [answer] = told(tmp_path, [trial(n, 0, binary=binary)], binary=binary)
    assert (len(answer.links), "y" in answer.spreads) == (links, spread)


def test_a_lone_value_gets_no_spread_and_no_link(tmp_path):
    costed = COVARIATES | {"cost": {"type": "number"}}
    frame = trial(400, 0).assign(cost=5123 * (np.arange(400) == 0), y=17.0 * (np.arange(400) == 1))
    for answer in told(tmp_path, [frame] * 5, {"method": "cate"}, covariates=costed):
        assert (set(answer.spreads), set(answer.links)) == ({"age"}, {"age", "sex"})


def test_more_analyses_do_not_average_the_noise_away():
    others = {"method": "two-stage", "adjust": ["sex", "age"]}
    checks = examine_locally(plan(a=BY_AGE, b=others), {"a": SITES["s00"]}, "standard")
    first, second = ([set(g.figures) for g in each.baseline] for each in checks.values())
    assert first == second


def test_a_sites_own_names_and_codes_stay_with_it(tmp_path):
    frame = SITES["s00"].replace({"sex": {"F": "Qx7-f", "M": "Qx7-m"}})
    frame.rename(columns={"age": "Qx7-months"}).to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "site.toml").write_text("""name = "a"
        [data]
        file = "rows.csv"
        [variables]
        arm = {}
        y = { unit = "Qx7-unit" }
        age = { column = "Qx7-months", multiply = 0.5, missing = ["Qx7-note"] }
        sex = { recode = { Qx7-f = "F", Qx7-m = "M" } }
    """)
    results = trialweave.run(plan(a=BY_AGE), local={"a": tmp_path}, out=tmp_path / "out")
    assert b"Qx7" not in (tmp_path / "out/journal/journal.sqlite").read_bytes()
    told = results.harmonisation().set_index("variable")
    assert list(told.index) == ["age", "sex"]
    assert list(told.loc["age", ["renamed", "multiply", "missing_codes"]]) == [True, 0.5, 1]
    assert told.recoded["sex"] == 2
