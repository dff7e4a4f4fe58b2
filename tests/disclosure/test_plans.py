"""Plans written to get more than a steward would think."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import trialweave
from audit.sites import plan, site
from consortium import Consortium, dataset
from direct_sites import DirectFederation, analysed, federation_of
from trialweave.checking import forecast_text
from trialweave.running import read_plan
from trialweave_numerics.derivations import derive
from trialweave_protocol.errors import InputError
from trialweave_protocol.operations.curves import SumCurves
from trialweave_site.release.admission import Admitted
from trialweave_site.release.answers import part_of_sum
from trialweave_site.release.approval import approve, prepare
from trialweave_site.site import Site

FRAME = site(60, 1).assign(never=0, blood="A")
TWO_STAGE = {"method": "two-stage"}
CODED = {"event": 1, "no_event": 0}


def overview(whole, secret=0, **settings):
    own = Site("a", dataset(FRAME), None, None, bytes([secret]), **settings)
    contract = read_plan(whole).contract()
    return prepare(own, contract).trials[""][contract.permits[0].rows.digest()].overview


def merged(cut):
    levels = [list(range(cut + 1)), list(range(cut + 1, 10))]
    return {"column": "grade", "type": "ordinal", "levels": levels}


def composite(name):
    parts = [{"column": column, **CODED} for column in ("y", "never")]
    return TWO_STAGE | {"outcome": {"column": name, "type": "binary", "any_of": parts}}


@pytest.mark.parametrize(
    ("name", "read_as"),
    [
        ("age", lambda n: {"type": "category", "cuts": [150 + n]}),
        ("age", lambda n: {"type": "number", "missing": 150 + n}),
        ("blood", lambda n: {"type": "category", "levels": ["A", *["B", "O"][:: 1 - 2 * n]]}),
    ],
)
def test_equal_versions_do_not_prove_that_nobody_has_a_value(name, read_as):
    whole = plan("binary", {"only": TWO_STAGE | {"adjust": name}})
    first, second = (overview(whole | {"covariates": {name: read_as(n)}}) for n in (0, 1))
    assert first.version != second.version


def test_nor_that_nobodys_follow_up_ends_between_two_horizons():
    cox = TWO_STAGE | {"measure": "hazard-ratio"}
    plans = [plan("survival", {"only": cox | {"horizon": day}}) for day in (400, 401)]
    assert len({overview(each).version for each in plans}) == 2


def test_renaming_a_composite_does_not_average_its_noise_away():
    plans = [plan("binary", {"only": composite(f"name{n}")}) for n in range(8)]
    events = int(FRAME.y[FRAME.arm == 0].sum())
    errors = [
        sum(overview(each, secret).events[0] - events for each in plans) / len(plans)
        for secret in range(16)
    ]
    assert sum(each**2 for each in errors) / len(errors) > 0.4


@pytest.mark.parametrize(
    ("outcome", "analysis"),
    [
        ("continuous", lambda n: TWO_STAGE | {"cohort": {"age": {"min": 40 + 2 * n}}}),
        ("survival", lambda n: TWO_STAGE | {"cohort": {"centre": [n, n + 1, n + 2, n + 3]}}),
        ("binary", lambda n: composite(f"name{n}")),
        ("survival", lambda n: TWO_STAGE | {"times": [10 * 2**n]}),
        ("binary", lambda n: {"method": "subgroups", "moderators": "age", "cuts": {"age": 50 + n}}),
        ("ordinal", lambda n: TWO_STAGE | {"outcome": merged(n)}),
    ],
)
def test_many_looks_at_one_outcome_need_the_stewards_agreement(tmp_path, outcome, analysis):
    own, expires = Consortium(tmp_path, {"a": FRAME}).sites["a"], datetime.now(UTC) + timedelta(1)
    few, many = (
        read_plan(plan(outcome, {f"a{n}": analysis(n) for n in range(count)})).contract()
        for count in (1, 9)
    )
    approve(own, few, "a test", expires)
    with pytest.raises(InputError, match="more than one figure per 5 people"):
        approve(own, many, "a test", expires)


def test_a_published_time_does_not_publish_whatever_is_called_its_status():
    whole = plan("survival", {"only": TWO_STAGE})
    assert not overview(whole, published=("days",)).published
    assert overview(whole, published=("y",)).published


def test_a_published_level_is_not_counted_exactly_at_a_cut_of_the_plans():
    whole = plan("ordinal", {"only": TWO_STAGE | {"outcome": merged(2)}})
    counts = {overview(whole, secret, published=("grade",)).means for secret in range(3)}
    assert len(counts) == 3


def test_comparisons_that_share_an_arm_share_the_noise_on_its_events():
    frame = site(90, 1).assign(arm=[0] * 20 + [1] * 30 + [2] * 40)
    whole = plan("binary", {name: TWO_STAGE | {"compare": list(name)} for name in ("ba", "cb")}) | {
        "treatment": {"column": "arm", "arms": {"a": 0, "b": 1, "c": 2}}
    }
    contract, rows, gaps = read_plan(whole).contract(), dataset(frame), []
    for secret in range(40):
        trial = prepare(Site("a", rows, None, None, bytes([secret])), contract).trials[""]
        first, second = (
            trial[contract.permits_in(name)[0].rows.digest()].overview for name in ("ba", "cb")
        )
        gaps.append(first.events[1] - second.events[0])
    # It is 2.2 for separate draws, and 0.55 where only the smaller layer and the rounding differ.
    assert sum(gap**2 for gap in gaps) / len(gaps) < 1


CLOSE = {f"h{day}": TWO_STAGE | {"horizon": day} for day in (100, 101)}


@pytest.mark.parametrize("third", [{"horizon": 102}, {"times": [102, 200]}])
def test_a_plan_with_close_times_in_several_analyses_is_refused_whole(third):
    whole = plan("survival", CLOSE | {"late": TWO_STAGE | third})
    named = r"100 \(in h100\), 101 \(in h101\), 102 \(in late\) are so close"
    with pytest.raises(InputError, match=named):
        trialweave.run(whole, local={"a": FRAME})
    assert "could date an event" in forecast_text(whole, None, None)
    assert not trialweave.run(whole, local={"a": FRAME}, policy="open").failed


def test_an_analysis_thins_its_own_close_times_whatever_the_others_ask():
    curves = {"curves": TWO_STAGE | {"times": [98, 99, 100, 101, 200]}}
    alone, beside = (
        trialweave.run(plan("survival", each), local={"a": site(200, 1)}).analyses["curves"]
        for each in (curves, CLOSE | curves)
    )
    assert alone.survival.times == [100, 101, 200]
    assert alone.survival == beside.survival


def first_events(whole, secrets):
    """Secrets × analyses × arms: the events by each curve's first time, at a lone site."""
    parsed, frames, totals = read_plan(whole), {"a": site(400, 1)}, []
    for secret in range(secrets):
        first = federation_of(parsed.model_copy(update={"seed": secret}), frames, "standard", "")
        totals.append([])
        for name in parsed.analyses:
            federation = DirectFederation(first.roster, name, first.studies)
            permit = federation.permit(SumCurves)
            admitted = Admitted(derive(federation, permit), permit, first.roster)
            table = admitted.request.read(part_of_sum(admitted, first.studies["a"]))
            totals[-1].append(table.events[:, 0, 0])
    return np.array(totals)


def test_curves_share_their_noise_at_one_time_and_not_between_two():
    times = [100], [101], [100, 250]
    whole = plan("survival", {f"a{n}": TWO_STAGE | {"times": each} for n, each in enumerate(times)})
    events = first_events(whole, 60)
    noise = (events - events.mean(axis=0)).transpose(1, 0, 2).reshape(3, -1)
    _, next_day, same_day = np.corrcoef(noise)[0]
    # Half of the variance lasts, and these have an SE of 0.09.
    assert abs(next_day) < 0.25 < same_day


def test_many_moderators_on_one_column_are_no_more_than_two_looks_at_a_band():
    def precision(copies):
        band = {"type": "category", "column": "age", "cuts": [60, 60.1]}
        names = [f"age{n}" for n in range(copies)]
        whole = plan("binary", {"only": {"method": "subgroups"}})
        contract = read_plan(whole | {"covariates": dict.fromkeys(names, band)}).contract()
        flat = {"effects": (0,) * 3, "information": (0,) * 3, "sparse": False}
        groupings = [{"moderator": name, **flat} for name in names]
        request = contract.permits[0].request(
            groupings=groupings, overall=0, part=1, counts_events=True
        )
        return sum(each.events[1] ** -2 for each in request.layout())

    assert precision(20) == pytest.approx(precision(2))
    assert precision(2) == pytest.approx(2 * precision(1))


def test_a_trial_with_no_controls_answers_a_jump_to_reference_whoever_it_lost():
    jump = {"method": "one-stage", "adjust": "age", "missing_outcomes": "jump-to-reference"}
    whole, treated = plan("continuous", {"only": jump}), FRAME[FRAME.arm == 1]
    effects = [
        analysed(whole, {"a": site(200, 1), "b": each})["only"].estimates["treatment"].estimate
        for each in (treated, treated.assign(score=treated.score.mask(treated.age > 70)))
    ]
    assert effects[0] == pytest.approx(effects[1], abs=0.1)
