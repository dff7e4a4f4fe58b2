"""Properties of everything that leaves the sites in a whole run."""

import json
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import trialweave
from consortium import Consortium, numbers_in
from simulated import COVARIATES, plan, trials
from trialweave.rounds import courier
from trialweave.running import read_plan
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Basis, Ramp
from trialweave_protocol.masks import total
from trialweave_protocol.operations.surfaces import Question, SumSurface
from trialweave_site.operations import surfaces
from trialweave_tables import read_toml

K = 5
MARKER = "Qx7-private-note"
EXTREME = 987_654_321.0
STAGED = COVARIATES | {
    "stage": {"type": "category", "levels": ["I", "II", "III"]},
    "marker": {"type": "number"},
}
ANALYSES = {
    "by_sex": {"method": "two-stage", "moderators": ["sex", "marker"], "adjust": "stage"},
    "by_stage": {"method": "two-stage", "moderators": "stage"},
    "overall": {"method": "two-stage"},
    "effects": {"method": "cate"},
    "blended": {"method": "cate", "aggregation": "tan-tree", "learner": "linear"},
    "moved": {"method": "transport", "target": "s00", "nuisance": "parametric"},
}


def awkward_sites(seed, binary, extreme):
    """Rare levels, stray missing values, outliers and private text, at sites large and tiny."""
    random = np.random.default_rng(seed)
    sites = trials(
        [200, 260, 180, random.integers(20, 60), random.integers(1, K)], seed, binary=binary
    )
    for frame in sites.values():

        def a_few(frame=frame):
            return frame.index.isin(random.choice(len(frame), random.integers(1, K)))

        frame["stage"] = np.where(a_few(), "III", random.choice(["I", "II"], len(frame)))
        frame["marker"] = random.normal(5, 1, len(frame))
        frame["note"], frame["id"] = MARKER, [f"{MARKER}-{row}" for row in frame.index]
        if len(frame) >= 20:
            frame.loc[random.choice(len(frame)), "marker"] = extreme
            if not binary:
                frame.loc[random.choice(len(frame)), "y"] = extreme
            for column in ("sex", "y"):
                frame[column] = frame[column].mask(a_few())
    return sites


class Released(NamedTuple):
    text: str
    clear: dict  # each site's answers
    sums: list  # the operation and total of each masked sum

    def same_as(self, other):
        ours, theirs = (
            np.concatenate([numbers_in(each.clear), *(values for _, values in each.sums)])
            for each in (self, other)
        )
        return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-9, atol=1e-9)


def everything_released(whole, sites, policy=None):
    replies, unseal = [], courier.unseal

    def overhear(*arguments):
        replies.append(unseal(*arguments))
        return replies[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(courier, "unseal", overhear)
        assert not trialweave.run(whole, local=sites, policy=policy).failed
    statements = [each for reply in replies for each in reply.statements if each.answer]
    clear, shares = {}, {}
    for statement in sorted(statements, key=lambda each: each.trial.site):
        answer = json.loads(statement.answer)
        if "masked" in answer:
            shares.setdefault((statement.operation, statement.request), []).append(answer["masked"])
        else:
            clear.setdefault(statement.trial.site, []).append(answer)
    text = "".join(reply.to_bytes().decode() for reply in replies)
    return Released(text, clear, [(key[0], total(each)) for key, each in shares.items()])


def counts_in(answer, terms):
    """The counts that an answer shows or implies, by what they count."""
    people = answer.get("participants", answer)
    counts = {name: people[name] for name in ("n", "treated") if isinstance(people.get(name), int)}
    if "treated" in counts:
        counts["control"] = counts["n"] - counts["treated"]
    if "deviations" in answer and "means" in answer:
        shares = dict(zip(terms, answer["means"], strict=True))
        levels = {term: round(share * counts["n"]) for term, share in shares.items() if "[" in term}
        for name in ("sex", "stage"):
            own = [count for term, count in levels.items() if term.startswith(name)]
            levels[f"{name}[reference]"] = counts["n"] - sum(own)
        counts |= levels
    return counts


@pytest.mark.parametrize(("seed", "binary"), [(0, False), (1, True), (2, False)])
def test_no_marker_extreme_or_small_count_leaves(seed, binary):
    whole = plan(binary=binary, covariates=STAGED, **ANALYSES)
    released = everything_released(whole, awkward_sites(seed, binary, EXTREME))
    assert MARKER not in released.text

    # If all that leaves is the same for another extreme, no arithmetic on it can find this one.
    assert released.same_as(everything_released(whole, awkward_sites(seed, binary, EXTREME / 7)))

    checked = read_plan(whole)
    terms = checked.analyses["moved"].rows(checked).terms
    for answers in released.clear.values():
        counts = [counts_in(answer, terms) for answer in answers]
        assert not any(0 < count < K for each in counts for count in each.values())
        for first, second in combinations(counts, 2):
            for name in first.keys() & second.keys() & {"n", "treated", "control"}:
                assert not 0 < abs(first[name] - second[name]) < K
    pools = [values for operation, values in released.sums if operation == "score"]
    assert len(pools) == 3
    for first, second in combinations(pools, 2):
        assert not any(0 < abs(round(gap)) < K for gap in first[:2] - second[:2])


def test_without_the_rules_the_extreme_would_show():
    whole = plan(covariates=STAGED, by_sex=ANALYSES["by_sex"])
    first, second = (
        everything_released(whole, awkward_sites(0, False, extreme), "open")
        for extreme in (1000, 2000)
    )
    assert not first.same_as(second)


def test_basis_statistics_do_not_tell_any_sites_oldest_age(shared_data, tmp_path, monkeypatch):
    """Each is a function of a design that is the same if the oldest patient is older still.

    The coordinator here asks for a knot at every year, which would pin an unclamped age exactly.
    """
    whole = read_toml(Path(__file__).parents[2] / "examples" / "ist.toml")
    whole["analyses"] = {"effects": {"method": "cate", "covariates": ["AGE"]}}
    axes = (Axis(quantiles=tuple(range(30, 105, 5))),)
    ramps = [(Ramp(covariate=0, low=year, high=110),) for year in range(70, 104)]
    question = Question(target="effect", basis=Basis(terms=((), *ramps)))
    designs, columns_of = [], surfaces._columns

    def overheard(working, *given):
        columns = columns_of(working, *given)
        designs.append(working.people.design(*columns))
        return columns

    monkeypatch.setattr(surfaces, "_columns", overheard)

    sites = {path.stem: pd.read_csv(path) for path in sorted((shared_data / "ist").glob("*.csv"))}
    for years in (0, 3):
        for frame in sites.values():
            frame.loc[frame.AGE[frame.OCCODE.between(1, 4)].idxmax(), "AGE"] += years
        federation = Consortium(tmp_path / str(years), sites)
        federation.approve(whole)
        pool = federation.pool(*sorted(sites, key=lambda name: len(sites[name])))
        request = SumSurface(rows=federation.rows("effects"), axes=axes, question=question, **pool)
        for name in sites:
            federation.answer(name, request)
    half = len(designs) // 2
    assert half == 36
    for before, after in zip(designs[:half], designs[half:], strict=True):
        np.testing.assert_array_equal(before, after)
