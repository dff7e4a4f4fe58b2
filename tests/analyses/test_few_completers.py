"""A trial that lost nearly all its outcomes must not count as if it had them."""

import pytest

from audit.sites import plan, site
from direct_sites import analysed

WHOLE = {"a": site(80, 1), "b": site(70, 2)}
ONE_STAGE = {"method": "one-stage", "effects": "common"}
JUMP = {"missing_outcomes": "jump-to-reference"}


def effect(outcome, options, frames):
    return analysed(plan(outcome, {"only": options}), frames)["only"].estimates["treatment"]


@pytest.mark.parametrize(
    ("outcome", "options"),
    [
        ("repeated", ONE_STAGE),
        ("repeated", ONE_STAGE | JUMP),
        ("continuous", {"method": "two-stage", "pooling": "common", **JUMP}),
    ],
)
def test_a_trial_with_one_outcome_in_each_arm_hardly_moves_the_pooled_effect(outcome, options):
    early = site(100, 5)
    early = early.assign(score=early.score.mask(early.groupby("arm").cumcount() > 0))
    without, beside = (effect(outcome, options, WHOLE | more) for more in ({}, {"c": early}))
    assert abs(beside.estimate - without.estimate) < without.se
    assert 0.85 < beside.se / without.se < 1.5
