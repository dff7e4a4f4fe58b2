"""Only known statistics leave, each with about one person's part of noise."""

from dataclasses import replace

import numpy as np
import pytest

import toy_operations
from consortium import Consortium, dataset
from simulated import plan, trial
from toy_operations import ToyFigures, ToyScores, ToyTotal, contract
from trialweave_protocol.errors import Code
from trialweave_protocol.policies import POLICIES
from trialweave_site.release.admission import Admitted
from trialweave_site.release.answers import in_the_clear, noise_of
from trialweave_site.release.draws import secret_draws
from trialweave_site.release.exit import Unsafe
from trialweave_site.release.study import Study
from trialweave_site.release.sums import SumDraws, fixed_sum, with_noise
from trialweave_site.site import Site
from trialweave_site.unreleased import Contributions, Counts, Estimates, Fit, Means, Shifted, Total

ANALYSIS = {"method": "two-stage", "adjust": ["age", "sex"]}
BINARY = plan(binary=True, only=ANALYSIS)
FRAME = trial(100, 1, binary=True)

pytestmark = pytest.mark.usefixtures("toys")


def released(frame, secret, terms=None, policy="standard", **settings):
    """The overview and the toy figures, with no ledger or envelope in the way."""
    terms = terms or contract(BINARY)
    rows = frame if not hasattr(frame, "columns") else dataset(frame)
    study = Study(Site("a", rows, None, None, bytes([secret]), **settings), terms, POLICIES[policy])
    permit = terms.permits[0]
    overview = study.trials[""][permit.rows.digest()].overview
    return overview, in_the_clear(Admitted(permit.request(), permit), study, "")


def one_by_one(cohort):
    n = len(cohort)
    return Estimates.linear(Fit(cohort.outcome, np.eye(n), np.eye(n)))


@pytest.mark.parametrize(
    "leak",
    [
        lambda cohort: cohort,
        lambda cohort: cohort.outcome,
        lambda cohort: cohort.outcome.tolist(),
        lambda cohort: {"values": cohort.outcome[:2], "covariance": np.eye(2)},
        lambda cohort: float(cohort.outcome.mean()),
        lambda cohort: "patient 17",
        lambda cohort: toy_operations.BlurredEstimates(values=[1], covariance=[[1]]),
        lambda cohort: type("Mine", (Counts,), {})(["a"], [1]),
        lambda cohort: Total(cohort.outcome[:2]),
        lambda cohort: Shifted(1),
        one_by_one,
    ],
)
def test_rows_or_a_type_that_the_gate_does_not_know_send_nothing(tmp_path, monkeypatch, leak):
    honest = toy_operations.toy_figures
    monkeypatch.setattr(
        toy_operations, "toy_figures", lambda r, c: honest(r, c) | {"arms": leak(c)}
    )
    sites = Consortium(tmp_path, {"a": FRAME})
    sites.approve(contract(BINARY))
    sites.assert_refused("a", sites.ask("a", ToyFigures(rows=sites.rows("toy"))), Code.SITE_FAULT)


@pytest.mark.parametrize(
    ("field", "leak"),
    [
        ("men", lambda cohort: Counts(list(map(str, cohort.people)), cohort.outcome)),
        ("men", lambda cohort: Counts(["packed"], [cohort.outcome @ 0.5 ** np.arange(100)])),
        ("age", lambda cohort: Means(list(map(str, cohort.people)), np.diag(cohort.outcome))),
    ],
)
def test_nor_does_a_column_in_the_guise_of_counts_or_means(tmp_path, monkeypatch, field, leak):
    honest = toy_operations.toy_figures
    monkeypatch.setattr(toy_operations, "toy_figures", lambda r, c: honest(r, c) | {field: leak(c)})
    sites = Consortium(tmp_path, {"a": FRAME})
    sites.approve(contract(BINARY))
    sites.assert_refused("a", sites.ask("a", ToyFigures(rows=sites.rows("toy"))), Code.SITE_FAULT)


@pytest.mark.parametrize(
    "leak",
    [
        lambda cohort: cohort.outcome[:2],
        lambda cohort: Total(cohort.outcome[:2]),
        lambda cohort: Contributions(cohort.outcome[None, :2]),
        lambda cohort: Contributions(np.diag(cohort.outcome)),
    ],
)
def test_a_steered_answer_is_a_sum_over_people_or_nothing(tmp_path, monkeypatch, leak):
    monkeypatch.setattr(toy_operations, "toy_scores", lambda request, cohort: leak(cohort))
    sites = Consortium(tmp_path, {"a": FRAME})
    sites.approve(contract(BINARY))
    sites.enrol()
    request = ToyScores(rows=sites.rows("toy"), ages=(1, 2), length=1, share=1)
    sites.assert_refused("a", sites.ask("a", request), Code.SITE_FAULT)


def test_a_figure_that_claims_to_rest_on_nobody_does_not_leave(monkeypatch):
    honest = toy_operations.toy_figures

    def exact(request, cohort):
        fit = Fit(cohort.outcome[:2] + 7, np.eye(2), np.zeros((len(cohort), 2)))
        return honest(request, cohort) | {"arms": Estimates.linear(fit)}

    monkeypatch.setattr(toy_operations, "toy_figures", exact)
    assert not released(FRAME, 0)[1].arms.values.any()


def test_under_open_everything_is_exact():
    overview, figures = released(FRAME, 0, policy="open")
    assert overview.events == tuple(FRAME.y.groupby(FRAME.arm).sum())
    assert figures.men == ((FRAME.sex == "M").sum(),)
    assert figures.age.sds[0] == pytest.approx(FRAME.age.std())
    assert figures.arms.values == pytest.approx(FRAME.y.groupby(FRAME.arm).mean().to_numpy())


def test_each_figure_has_one_persons_part_of_noise_and_an_arms_figures_share_it():
    rows, terms = dataset(FRAME), contract(BINARY)
    draws = [released(rows, secret, terms) for secret in range(200)]
    events = FRAME.y.groupby(FRAME.arm).sum().to_numpy()
    counted = np.array([overview.events for overview, _ in draws]) - events
    estimated = np.array([50 * figures.arms.values for _, figures in draws]) - events
    ages = np.array([figures.age.means[0] for _, figures in draws]) - FRAME.age.mean()
    for errors in (*counted.T, *estimated.T, ages * 100 / (2 * FRAME.age.std())):
        assert abs(errors.mean()) < 0.25
        assert 0.85 < errors.std() < 1.2
    # Averaging the two gains little, where independent draws would leave 0.71.
    assert ((counted + estimated) / 2).std() > 0.85
    variances = np.array([np.diag(figures.arms.covariance) for _, figures in draws]) * 50**2
    assert variances.mean(axis=0) == pytest.approx(events * (1 - events / 50) + 1, rel=0.03)
    assert (variances.std(axis=0) > 0.5).all()
    assert {overview.people for overview, _ in draws} == {(50, 50)}


def test_titles_names_and_the_order_of_rows_key_nothing():
    renamed = contract(BINARY | {"title": "Other"}, ["other"])
    first, second = released(FRAME, 3), released(FRAME.sample(frac=1, random_state=1), 3, renamed)
    assert [each.to_bytes() for each in first] == [each.to_bytes() for each in second]


def test_filters_that_exclude_nobody_do_not_average_the_noise_away():
    rows, events = dataset(FRAME), FRAME.y.groupby(FRAME.arm).sum().to_numpy()
    plans = [contract(BINARY | {"cohort": {"age": {"min": age}}}) for age in range(12)]
    errors = np.array(
        [
            [released(rows, secret, each)[0].events - events for each in plans]
            for secret in range(20)
        ]
    )
    assert errors.mean(axis=1).std() > 0.55  # separate draws would leave 0.3
    # Nor do equal answers prove equal people.
    assert errors.std(axis=1).mean() > 0.3


def test_a_subgroups_size_is_blurred():
    rows, women = dataset(FRAME), contract(BINARY | {"cohort": {"sex": "F"}})
    assert len({released(rows, secret, women)[0].people for secret in range(10)}) > 3


def test_a_published_outcomes_totals_are_exact_for_whole_arms_only():
    rows, events = dataset(FRAME), tuple(FRAME.y.groupby(FRAME.arm).sum())
    everyone = contract(BINARY | {"cohort": {"age": {"min": 0}}})
    for terms, exact in ((None, True), (everyone, False)):
        seen = {released(rows, secret, terms, published=("Y",))[0].events for secret in range(8)}
        assert (seen == {events}) == exact


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_masked_total_has_the_noise_that_is_declared(tmp_path, count):
    frames = {f"s{i}": trial(60 if i < 2 else 2, i, binary=True) for i in range(count)}
    sites = Consortium(tmp_path, frames)
    sites.approve(contract(BINARY))
    federation = sites.enrol()
    request = ToyScores(rows=sites.rows("toy"), ages=(0,) * 900, length=60, share=0.25, masked=True)
    summed = sites.carry_out(federation.steer(request))
    errors = summed.values - sum(frame.y.sum() for frame in frames.values())
    assert summed.noise[0] == pytest.approx(120 * np.sqrt(count / max(count - 1, 1)))
    assert errors.std() == pytest.approx(summed.noise[0], rel=0.08)
    sites.carry_out(federation.ask(ToyFigures))
    assert sites.carry_out(federation.add_up(ToyTotal)).noise == pytest.approx(
        summed.noise[0] / 120
    )


def test_adding_a_person_changes_nobody_elses_lot():
    frame = FRAME.assign(age=60.0)  # so that many rows are alike
    lots = []
    for rows in (frame, frame.drop(index=17)):
        terms, site = contract(BINARY), Site("a", dataset(frame), None, None, b"")
        study = Study(replace(site, dataset=dataset(rows)), terms, POLICIES["standard"])
        [population] = study.trials[""].values()
        cohort = population.cohort
        lots.append({*zip(cohort.lot, cohort.arm, cohort.outcome, strict=True)})
    assert (len(lots[0]), len(lots[0] - lots[1]), len(lots[1] - lots[0])) == (100, 1, 0)


def test_nor_do_such_filters_average_a_totals_noise_away():
    request, exact = ToyTotal(rows=contract(BINARY).permits[0].rows, centre=0), np.zeros(2000)

    def noise(epoch):
        draws = SumDraws(secret_draws(bytes([epoch])), secret_draws(b"the same people"))
        return with_noise(exact, exact + 1, request, draws)

    noises = np.array([noise(epoch) for epoch in range(16)])
    assert noises.std() == pytest.approx(1, abs=0.05)
    assert noises.mean(axis=0).std() > 0.7
    # And two epochs' totals do not differ by one member's change alone.
    assert (noises[0] - noises[1]).std() > 0.95


@pytest.mark.parametrize("smaller", [1, 1.7, 2.8])
@pytest.mark.parametrize("ratio", [1.2, 2, 4, 30])
def test_one_total_at_two_scales_does_not_cancel_its_noise(smaller, ratio):
    request, exact = ToyTotal(rows=contract(BINARY).permits[0].rows, centre=0), np.zeros(20_000)
    draws = SumDraws(secret_draws(b"one epoch"), secret_draws(b"the same people"))
    noises = [
        with_noise(exact, exact + each, request, draws) for each in (smaller, ratio * smaller)
    ]
    left = 1 / np.linalg.inv(np.cov(noises)).sum()  # in the best unbiased mixture of the two
    assert left > 0.87 * smaller**2


def test_a_totals_lasting_noise_is_keyed_by_the_people_and_not_by_the_filter(tmp_path):
    keys = []
    for place, least in enumerate([0, 1, FRAME.age.min() + 0.01]):
        sites = Consortium(tmp_path / str(place), {"a": FRAME})
        study = sites.approve(contract(BINARY | {"cohort": {"age": {"min": least}}}))["a"]
        permit = sites.enrol().permit(ToyTotal)
        admitted = Admitted(permit.request(centre=0), permit, sites.federation.roster)
        keys.append(noise_of(admitted, study, ""))
    assert len({each.of_epoch for each in keys}) == 3
    assert keys[0].of_totals == keys[1].of_totals != keys[2].of_totals


@pytest.mark.parametrize(("policy", "deviation"), [("open", 0), ("standard", 0.5)])
def test_a_search_sees_outcomes_shifted_as_for_so_many_figures(monkeypatch, policy, deviation):
    honest, seen = toy_operations.toy_figures, []

    def searching(request, cohort):
        seen.append((yield Shifted(25)))
        return honest(request, cohort)

    monkeypatch.setattr(toy_operations, "toy_figures", searching)
    released(FRAME, 0, policy=policy)
    assert seen[0].std() == pytest.approx(deviation, rel=0.2)


def test_a_total_that_is_no_number_is_a_fault_and_not_a_share_of_zero():
    request = contract(BINARY).permits[1].request(centre=0)
    with pytest.raises(Unsafe, match="finite"):
        fixed_sum(request, Total(np.array([1, np.nan])))
