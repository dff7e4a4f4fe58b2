"""The attempts on a whole plan, in short. `python -m audit` in benchmarks/ makes them at length."""

import pytest

import trialweave
from audit import dating, guessing
from audit.decoding import DECODERS, advantage, evidence
from audit.sites import EVERY_ANALYSIS, plan, sites
from consortium import numbers_in


def test_outcomes_are_guessed_at_most_20_points_better_at_sites_of_40():
    known = evidence(plan("binary", EVERY_ANALYSIS), sites([40] * 3, target=150), "standard")
    for decoder in DECODERS:
        assert advantage(known, decoder, draws=20) < 20, decoder.__name__


def test_under_open_each_of_those_attempts_succeeds():
    known = evidence(plan("binary", EVERY_ANALYSIS), sites([40] * 2, target=150), "open", "s0")
    for decoder in DECODERS:
        assert advantage(known, decoder, draws=5) > 25, decoder.__name__


REGRESSIONS = {"a": EVERY_ANALYSIS["two-stage"]}


@pytest.mark.parametrize(
    ("secret", "whole"),
    [
        (guessing.events_in_an_arm, plan("binary", REGRESSIONS)),
        (guessing.people_with_a_level, plan("binary", REGRESSIONS)),
        (
            guessing.day_of_a_lone_death,
            plan("survival", {"a": {"method": "two-stage", "horizon": 300}}),
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_small_secret_is_named_under_open_but_not_under_standard(secret, whole):
    frames = sites([60, 60], target=10)
    assert guessing.guessed(secret, whole, frames, "open", 40)[0] > 0.85
    assert guessing.guessed(secret, whole, frames, "standard", 80)[0] < 0.7


def test_close_times_and_horizons_date_a_death_under_open_but_not_under_standard():
    whole = dating.PLANS["times, horizons and a restricted mean"]
    attempt = dating.day_of_a_death, whole, sites([100, 100], target=10)
    assert guessing.guessed(*attempt, "open", 20)[0] > 0.85
    # Two horizons are answered, so three of the five days at most could ever be named.
    assert guessing.guessed(*attempt, "standard", 40)[0] < 0.7


def test_the_published_seed_does_not_redraw_a_simulations_noise(tmp_path, monkeypatch):
    frames, whole = sites([60, 60]), plan("continuous", {"a": {"method": "two-stage"}})

    def run_by(user):
        monkeypatch.setattr(
            "trialweave.exchange.simulation_key.user_state_path", lambda _: tmp_path / user
        )
        return trialweave.run(whole, local=frames).to_dict()

    monkeypatch.delenv("TRIALWEAVE_SIMULATION_KEY")
    first, again, other = run_by("analyst"), run_by("analyst"), run_by("reader")
    assert first == again
    assert first["simulated"]
    assert (tmp_path / "analyst" / "simulation.key").read_text() not in str(first)
    ours, theirs = (numbers_in(each["analyses"]["a"]["estimates"])[0] for each in (first, other))
    assert ours != theirs


def test_adding_an_analysis_changes_no_digit_of_the_others():
    frames = sites([120, 90, 60, 6], target=150)
    trials = {"sites": [name for name in frames if name != "target"]}
    kept = {name: EVERY_ANALYSIS[name] | trials for name in ("two-stage", "cate")}
    other = {"method": "two-stage", "outcome": {"column": "score", "type": "continuous"}}
    first, second = (
        trialweave.run(plan("binary", each), local=frames).to_dict()["analyses"]
        for each in (kept, {"other": other, "transport": EVERY_ANALYSIS["transport"], **kept})
    )
    assert [first[name] for name in kept] == [second[name] for name in kept]


def test_transports_many_answers_do_not_add_up_to_the_count_of_a_rare_level():
    whole, frames = plan("binary", {"a": EVERY_ANALYSIS["transport"]}), sites([60, 60], target=60)
    assert guessing.guessed(guessing.people_with_a_level, whole, frames, "standard", 80)[0] < 0.7
