"""The description behind the checks costs nothing, and shows nobody."""

from functools import partial

import numpy as np
import pytest

import trialweave
from consortium import Consortium
from simulated import COVARIATES, plan, trial, trials
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.masks import total
from trialweave_protocol.operations.characterise import Characterise, CharacterisePool
from trialweave_protocol.operations.regress import Score
from trialweave_site.operations import characterise
from trialweave_site.release.figures import Roughener
from trialweave_site.release.policy import tightest

BY_AGE = {"method": "two-stage", "moderators": "age", "adjust": "sex"}
SITES = trials([200, 150, 180, 8, 3])


def told(folder, frame, **variables):
    sites = Consortium(folder, {"a": frame})
    sites.approve(plan(a=BY_AGE, **variables))
    return sites.answer("a", Characterise(rows=sites.rows("a")))


def test_it_takes_no_round_or_row_and_pooled_trials_release_nothing_in_the_clear():
    results = trialweave.run(plan(a=BY_AGE), local=SITES)
    result, released = results.analyses["a"], results.releases()
    assert (results.rounds, result.n) == (1, sum(map(len, SITES.values())))
    pooled = released[released.site.isin(result.sites_pooled) & (released.operation != "standing")]
    assert set(pooled.operation) == {"score", "characterise-pool"}
    assert pooled.masked.all()


@pytest.mark.parametrize("fault", [Refusal(Code.DECLINED), RuntimeError()])
def test_a_refusal_of_it_fails_nothing(monkeypatch, fault):
    def refuse(*_):
        raise fault

    expected = trialweave.run(plan(a=BY_AGE), local=SITES).to_dict()["analyses"]
    monkeypatch.setattr(characterise, "characterise", refuse)
    monkeypatch.setattr(characterise, "characterise_pool", refuse)
    results = trialweave.run(plan(a=BY_AGE), local=SITES)
    assert results.to_dict()["analyses"] == expected
    assert list(results.checks["a"].unchecked) == list(SITES)
    assert sum(len(each.refusals) for each in results.released) == len(SITES)


def test_a_small_trial_refuses_it_in_the_clear_and_a_pool_has_one_roster(tmp_path):
    sites = Consortium(tmp_path, SITES)
    sites.approve(plan(a=BY_AGE))
    rows = sites.rows("a")
    sites.assert_refused("s03", sites.ask("s03", Characterise(rows=rows)), Code.TOO_SMALL)
    sites.answer("s03", Score(rows=rows, **sites.pool("s03", "s04", "s01")))
    smaller = CharacterisePool(rows=rows, **sites.pool("s03", "s01"))
    sites.assert_refused("s03", sites.ask("s03", smaller), Code.CONFLICT)


def rougheners(policy="standard"):
    def stream(secret, *purpose):
        return np.random.default_rng([secret, *repr(purpose).encode()])

    return [Roughener(tightest(policy), partial(stream, secret)) for secret in range(300)]


@pytest.mark.parametrize(("policy", "k"), [("standard", 5), ("strict", 11)])
@pytest.mark.parametrize("n", [30, 100, 5000])
def test_no_small_count_is_shown_or_can_be_told_from_none(policy, k, n):
    shown = {
        count: np.array([n * each.share(count, n, "level") for each in rougheners(policy)])
        for count in (0, 1, k - 1, k + 1)
    }
    for counts in shown.values():
        assert not ((counts > 0) & (counts < k - 1e-9)).any()
        assert (counts == 0).any()
    # Whatever is commonly shown of one person is also shown of none.
    assert np.isin(shown[1], shown[0]).mean() > 0.95


def test_the_moments_of_a_flag_do_not_count_its_few_ones():
    def released(ones):
        values = 1.0 * (np.arange(200) < ones)
        return np.array([[*dict(each.moments(values, 1, "x")).values()] for each in rougheners()])

    one, two = released(1), released(2)
    assert (np.abs(one.mean(axis=0) - two.mean(axis=0)) < one.std(axis=0) / 2).all()


def test_an_anchors_size_does_not_follow_so_neither_does_a_tiny_members():
    sizes = {n: [each.size(n) for each in rougheners()] for n in (100, 101, 102)}
    assert set(sizes[100]) & set(sizes[101]) & set(sizes[102]) >= {95, 100, 105}


def test_a_tiny_member_adds_nothing_and_that_cannot_be_seen(tmp_path):
    def summed(tiny):
        sites = Consortium(tmp_path / str(len(tiny)), {"tiny": tiny, "large": SITES["s00"]})
        sites.approve(plan(a=BY_AGE))
        request = CharacterisePool(rows=sites.rows("a"), **sites.pool("tiny", "large"))
        return total([sites.answer(name, request).masked for name in sites.sites])

    sums = summed(trial(1, 5))
    assert list(sums) == list(summed(trial(4, 6).assign(y=1e6)))
    weight, first, second = sums[-3:]
    assert second - first**2 / weight > 1e-6  # a lone member's would be 0


def test_more_analyses_do_not_average_the_noise_away():
    others = {"method": "two-stage", "adjust": ["sex", "age"]}
    checks = trialweave.run(plan(a=BY_AGE, b=others), local={"a": SITES["s00"]}).checks
    first, second = ([set(g.figures) for g in each.baseline] for each in checks.values())
    assert first == second


def test_a_few_extreme_or_implausible_values_leave_no_trace(tmp_path):
    ranged = COVARIATES | {"age": COVARIATES["age"] | {"range": [18, 110]}}
    answers = []
    for extreme in 140, 150:
        frame = SITES["s00"].assign(age=SITES["s00"].age.mask(SITES["s00"].index < 4, extreme))
        answers.append(told(tmp_path / str(extreme), frame, covariates=ranged))
    assert answers[0].arms == answers[1].arms
    assert not answers[0].suspicions.out_of_range


def test_rows_that_could_be_guessed_get_no_hash(tmp_path):
    plain = trial(200, 1, binary=True).assign(age=lambda d: d.age > 60).astype({"age": int})
    assert told(tmp_path / "as enrolled", plain, binary=True).mark
    assert told(tmp_path / "sorted", plain.sort_values(["arm", "y"]), binary=True).mark is None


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


def test_a_pool_tells_neither_a_members_rare_level_nor_its_size(tmp_path):
    """The anchor has nobody at the level, so its share is 0, and its size is a multiple of k."""
    staged = COVARIATES | {"stage": {"type": "category", "levels": ["I", "II"]}}
    small = trial(9, 5).assign(stage=["II"] + ["I"] * 8, arm=[0, 1] * 4 + [0])
    sites = Consortium(tmp_path, {"small": small, "large": SITES["s00"].assign(stage="I")})
    sites.approve(plan(a={"method": "two-stage", "adjust": "stage"}, covariates=staged))
    request = CharacterisePool(rows=sites.rows("a"), **sites.pool("small", "large"))
    sums = total([sites.answer(name, request).masked for name in sites.sites])
    size, first, first_squares, second, second_squares = sums[:5]
    counts = np.array([size, first, second, size - first, first + second])
    assert (np.abs(counts - counts.round()) > 1e-6).all()
    assert first_squares == second_squares == 0


def test_a_pool_does_not_describe_a_number_that_only_one_person_has():
    sites = {name: frame.assign(cost=0.0) for name, frame in SITES.items()}
    sites["s03"].loc[0, "cost"] = 5123
    costed = COVARIATES | {"cost": {"type": "number"}}
    options = {"method": "two-stage", "adjust": ["age", "cost"]}
    baseline = trialweave.run(plan(a=options, covariates=costed), local=sites).baseline()
    assert set(baseline.variable[baseline.role == "pool"]) == {"age", "y"}
