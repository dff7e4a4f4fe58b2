"""Every answer that a site can give is shown whole, and under the right labels."""

import json
import re
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest

import simulated
import trialweave
from commandline import trialweave as command
from commandline import trialweave_site
from consortium import Consortium, numbers_in
from deployment.institutions import succeed
from toy_operations import contract
from trialweave_protocol.messages import Statement
from trialweave_protocol.operations import requests
from trialweave_site.site import ledger_of
from trialweave_site.views.answers import kept_back, shown
from trialweave_site.views.blocks import Grid, as_text
from trialweave_site.views.figures import number


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """What one site sent, as statements and as its steward would have read them."""
    out, sites = tmp_path_factory.mktemp("out"), simulated.trials([400, 300, 300])
    # Few treated men, and a clear gap in age, so that a swapped label would show.
    first = sites["s00"]
    first.loc[(first.arm == 1) & (first.index > 60), "sex"] = "F"
    first["age"] += 20 * first.arm
    plan = simulated.plan(
        by_age={"method": "two-stage", "moderators": ["age", "sex"]},
        who={"method": "cate", "aggregation": "meta-analysis", "diagnostics": False},
        there={"method": "transport", "target": "s02", "nuisance": "parametric"},
    )
    with patch.object(trialweave.Results, "save"):
        trialweave.run(plan, local=sites, out=out)
    ledger = ledger_of(out / "journal" / "simulation" / "site-1")
    with closing(sqlite3.connect(ledger.path)) as database:
        texts = database.execute("SELECT statement FROM statements").fetchall()
    statements = [Statement.model_validate_json(text) for (text,) in texts]
    with ledger.transaction() as transaction:
        return first, list(zip(statements, shown(statements, transaction), strict=True))


def figures(answer):
    grids = [each for each in answer.body if isinstance(each, Grid) and not each.folded]
    return {f"{g.title} {row[0]}".strip(): row[1:] for g in grids for row in g.rows}


def test_no_figure_of_a_clear_answer_is_left_out(answers):
    def values(parsed):
        """But for covariances, which are shown as standard errors and correlations."""
        if isinstance(parsed, dict):
            hidden = "covariance", "covariance_root", "basis"
            return [values(each) for key, each in parsed.items() if key not in hidden]
        return list(map(values, parsed)) if isinstance(parsed, list) else parsed

    clear = [(s, each) for s, each in answers[1] if s.request and '"masked"' not in s.answer]
    assert len({statement.operation for statement, _ in clear}) >= 5
    for statement, answer in clear:
        sent = Counter(
            number(float(each)) for each in numbers_in(values(json.loads(statement.answer)))
        )
        cells = Counter(
            c for g in answer.body if isinstance(g, Grid) for r in g.rows for c in r[1:]
        )
        assert sent <= cells, statement.operation


def test_labels_are_those_of_the_figures(answers):
    rows, read = answers[0], {s.operation: figures(each) for s, each in answers[1]}
    men = rows[rows.sex == "M"].arm.value_counts()
    for arm in (0, 1):
        age = rows.age[rows.arm == arm].mean()
        for operation, label, true in [
            ("regress", f"People › sex[M], arm = {arm}", men[arm]),
            ("characterise", f"arm = {arm} › sex › M", men[arm]),
            ("characterise", f"arm = {arm} › age", age),
            ("describe", "sex › Levels › M", men.sum()),
            ("summarise", "People › sex[M]", men.sum()),
        ]:
            assert float(read[operation][label][0]) == pytest.approx(true, abs=5), label
        plain = read["weigh-alone"][f"Mean outcome unadjusted, arm = {arm}"][0]
        assert float(plain) == pytest.approx(rows.y[rows.arm == arm].mean(), abs=0.15)


def test_an_operation_that_says_nothing_of_its_fields_is_labelled_too(tmp_path, toys):
    frame = simulated.trial(200, 1, effect=5)
    sites = Consortium(tmp_path, {"a": frame}, review=True)
    sites.approve(contract(simulated.plan(toy={"method": "two-stage", "adjust": ["age", "sex"]})))
    sites.ask("a")
    _, answer = kept_back(sites.sites["a"].ledger)[0]
    read = figures(answer)
    assert float(read["arm = 1"][0]) == pytest.approx(frame.y[frame.arm == 1].mean(), abs=0.2)
    assert float(read["Men"][0]) == pytest.approx(np.sum(frame.sex == "M"), abs=4)


def test_the_demos_plan_is_one_short_page_with_each_kind_of_answer_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    succeed(command("demo", "--files-only", "--out", "."))
    shutil.copy("sites/trial_a.csv", "rows.csv")
    succeed(trialweave_site("init", "--data", "rows.csv"))
    page = succeed(trialweave_site("check", "plan.toml"))
    assert len(page.split()) < 500
    assert not re.search(r"(?i)\b(permit|standing|epoch|roster|contract|steered)", page)
    in_full = succeed(trialweave_site("check", "plan.toml", "--in-full"))
    assert in_full.count(requests()["characterise"].discloses) == 1


def test_a_name_cannot_forge_a_row():
    assert as_text([Grid("", ["Plan"], [["a\nb\x1b[2J"]])]) == "Plan\na\\nb\\x1b[2J"
