"""The baseline table's noise must not invent missing values or levels."""

import pytest

from consortium import Consortium
from simulated import plan, trial
from trialweave_protocol.operations.characterise import Characterise


@pytest.mark.parametrize(("blanks", "told"), [(0, set()), (3, set()), (60, {"age"})])
def test_only_variables_with_many_gaps_are_said_to_have_any(tmp_path, blanks, told):
    frames = {f"s{seed}": trial(200, seed) for seed in range(20)}
    for frame in frames.values():
        frame["age"] = frame.age.mask(frame.index < blanks)
    sites = Consortium(tmp_path, frames)
    sites.approve(plan(effects={"method": "cate"}))
    request = Characterise(rows=sites.rows("effects"))
    for name in frames:
        assert {each for arm in sites.answer(name, request).arms for each in arm.missing} == told


@pytest.mark.parametrize("men", [0, 3])
def test_a_level_of_none_or_few_has_no_share(tmp_path, men):
    frames = {f"s{seed}": trial(200, seed) for seed in range(20)}
    for frame in frames.values():
        frame["sex"] = ["M"] * men + ["F"] * (200 - men)
    sites = Consortium(tmp_path, frames)
    sites.approve(plan(effects={"method": "cate"}))
    request = Characterise(rows=sites.rows("effects"))
    arms = [arm for name in frames for arm in sites.answer(name, request).arms]
    assert {arm.moments["sex[M]"].mean for arm in arms} == {0}
