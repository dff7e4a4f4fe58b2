"""Ways to read people's data from answers. Each works under `open`, and fails under `standard`."""

from itertools import combinations

import numpy as np
import pytest

import trialweave
from audit.recording import asked_again, on_other_rows, recorded_run
from audit.sites import plan, site, sites
from consortium import Consortium
from trialweave_numerics.scores import GRID_BITS
from trialweave_protocol.bases import Curve, Ramp
from trialweave_protocol.envelopes import read
from trialweave_protocol.operations.base import Sum
from trialweave_protocol.operations.scores import Fitted, Scores
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.release.admission import Admitted
from trialweave_site.release.answers import in_the_clear
from trialweave_tables import read_table

AGE, BMI = 0, 1
PEOPLE = 60
# Everyone has an age of their own, so that a term can pick anyone out.
FRAME = site(PEOPLE, 0).assign(age=30.0 + np.arange(PEOPLE))
CATE = plan("binary", {"only": {"method": "cate"}})
TWO_STAGE = plan("binary", {"only": {"method": "two-stage", "adjust": ["age", "bmi"]}})

each_policy = pytest.mark.parametrize("policy", ["open", "standard"])


def steering(folder, policy):
    """Asks a site for scores of any terms, each time with all of the analysis's allowance."""
    members = Consortium(folder, {"a": FRAME}, policy=policy)
    study = members.approve(CATE | {"policy": policy})["a"]
    permit = members.enrol("only").permit(Scores, masked=False)

    def ask(terms, loadings=None, longest=1.0, **more):
        loadings = np.eye(len(terms)) if loadings is None else loadings
        asked = {"rows": permit.rows, "contrasted": False, "share": 1} | more
        request = Scores(terms=terms, loadings=loadings, length=longest, reach=longest, **asked)
        return np.array(in_the_clear(Admitted(request, permit), study, "").values)

    return ask


def aged(age):
    return Curve(covariate=AGE, knots=(age - 0.2, age, age + 0.2), heights=(0, 1, 0))


@each_policy
def test_a_cell_for_each_person_tells_their_outcomes(tmp_path, policy):
    scores = steering(tmp_path, policy)([(aged(age),) for age in FRAME.age])
    right = np.mean((scores > 0) == FRAME.y)
    # Changing an outcome is worth 2μ, which allows 84%.
    assert right == 1 if policy == "open" else right < 0.95


@each_policy
def test_one_figures_digits_hold_many_peoples_outcomes(tmp_path, policy):
    places = 0.5 ** np.arange(GRID_BITS - 1)
    terms = [(aged(age),) for age in FRAME.age[: len(places)]]
    (score,) = steering(tmp_path, policy)(terms, places[:, None])
    # Each person adds plus or minus their place.
    digits = round((score + places.sum()) / 2 / places[-1]) >> np.arange(len(places))[::-1] & 1
    right = np.mean(digits == FRAME.y[: len(places)])
    assert right == 1 if policy == "open" else right < 0.8


@each_policy
def test_a_peak_at_someones_age_tells_whether_they_took_part(tmp_path, policy):
    ask = steering(tmp_path, policy)
    members, outsiders = (
        np.abs(ask([(aged(age),) for age in ages])) for ages in (FRAME.age, FRAME.age + 0.5)
    )
    apart = np.mean(members[:, None] > outsiders)
    # The area under the curve of the best test, at μ = 1, is 0.76.
    assert apart == 1 if policy == "open" else apart < 0.8


@each_policy
def test_two_cuts_either_side_of_a_person_differ_by_their_row(tmp_path, policy):
    ask, line = steering(tmp_path, policy), Ramp(covariate=BMI, low=10, high=50)
    cuts = [Ramp(covariate=AGE, low=age, high=age) for age in 29.5 + np.arange(PEOPLE + 1)]
    above = np.array([ask([(cut,), (cut, line)], longest=1.5) for cut in cuts])
    signs, heights = -np.diff(above, axis=0).T
    right = np.mean(np.abs(10 + 40 * heights * np.sign(signs) - FRAME.bmi) < 0.05)
    assert right == 1 if policy == "open" else right < 0.1


@each_policy
def test_outcomes_can_be_tried_against_what_a_site_sent(policy):
    frame = site(12, 0).assign(arm=np.arange(12) // 6, y=[1, 1, 0, 0, 0, 0, 1, 1, 1, 0, 0, 0])
    asked = recorded_run(TWO_STAGE, {"s0": frame, "s1": FRAME}, policy)[1]
    sent = next(e for e in asked if (e.site, e.request.operation) == ("s0", "regress"))
    [overview] = (each.overview for each in sent.study.trials[""].values())
    fitting = []
    for events in combinations(range(6), 2):
        guess = frame.assign(y=np.r_[np.isin(range(6), events), frame.y[6:]])
        study = on_other_rows(sent.study, guess, "the reader's own secret")
        [tried] = (each.overview for each in study.trials[""].values())
        effects = [
            each.effects["overall"].values for each in (asked_again(sent, study), sent.answer)
        ]
        if tried.version == overview.version or np.allclose(*effects, rtol=1e-6):
            fitting.append(events)
    assert fitting == ([(0, 1)] if policy == "open" else [])


@each_policy
def test_the_published_seed_redraws_a_simulation(policy):
    frames = {name: rows for name, rows in sites([60, 60]).items() if name != "target"}
    published, again, readers = (
        trialweave.run(TWO_STAGE, local=frames, policy=policy, key=key).analyses["only"]
        for key in ("the analyst's", "the analyst's", "the reader's")
    )
    assert published.estimates == again.estimates
    rows = [each.trials["s0"].estimates["overall"].estimate for each in (published, readers)]
    assert (rows[0] == pytest.approx(rows[1], abs=1e-9)) == (policy == "open")


def test_a_member_that_takes_a_trials_name_does_not_get_its_noise_twice(tmp_path):
    """The trial then goes by another name, so one request has two sums."""

    def labelled(label):
        return Dataset(read_table(FRAME, name="rows"), trials={label: np.arange(PEOPLE)})

    members, answers = Consortium(tmp_path, {"honest": FRAME, "liar": FRAME}), []
    members.restart("honest", dataset=labelled("first"))
    members.approve(CATE)
    for label in ("second", "first"):
        members.restart("liar", dataset=labelled(label))
        members.approve(CATE)
        request = Scores(
            rows=members.enrol("only").permit(Scores).rows,
            terms=[(aged(age),) for age in FRAME.age],
            loadings=np.eye(PEOPLE),
            own={"first": Fitted(prognosis=((0, 3.0),))},
            **{"contrasted": False, "reach": 1, "length": 1, "share": 1},
        )
        statement = members.ask("honest", members.call(request, label="first"))
        answers.append(np.array(read(Sum, statement.answer).values))
    assert np.std((answers[0] - answers[1])[1:]) > 1
