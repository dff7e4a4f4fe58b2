"""A sample of everything that users store: a federation of synthetic sites, after one run.

    cd tests && python -m formats.sample

That writes samples/VERSION.tar.xz. Run it just before a release. A released version's sample is
never written again, since later versions are tested on it. Its keys protect nothing.
"""

import json
import shutil
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from commandline import trialweave
from deployment.institutions import Institutions, succeed
from trialweave import Results
from trialweave.analyses import method_module
from trialweave.running import read_plan
from trialweave_site.release.approval import approve
from trialweave_site.site import Site

HERE = Path(__file__).parent
SAMPLES = HERE / "samples"
SIZES = {"leeds": 260, "oslo": 220, "turin": 200, "york": 200, "St Mary's": 16}
KEPT = "leeds", "oslo"  # the sites whose folders are in the sample
FEDERATION = "the federation"
MAPPED = """\
format = 1
name = "oslo"
policy = "standard"
review = false
budget = 5000
privacy_budget = 4
smallest_pool = 2

[data]
file = "rows.csv"
id = "person"
keep = { consent = "Y" }
join = { file = "outcomes.csv" }

[variables]
arm = {}
y = { missing = [9] }
age = { column = "age_in_decades", multiply = 10 }
sex = { recode = { K = "F" } }
"""


def write_sample(root: Path) -> None:
    federation = Institutions(root, by_mail=SIZES, sizes=SIZES)
    _give_its_own_codes(federation.sites["oslo"])
    plan = Path(shutil.copy(HERE / "plan.toml", root))
    shutil.copy(HERE.parents[1] / "examples" / "published.csv", root)
    for folder in federation.sites.values():
        # Longer than the command allows, so that the tests do not expire.
        expires = datetime(2999, 1, 1, tzinfo=UTC)
        approve(
            Site.open(folder, folder), read_plan(plan).contract(), "a test", expires, detailed=True
        )
    _run_keeping_the_letters(federation, plan, root / "letters")
    _write_predictions(root)
    for name in SIZES.keys() - set(KEPT):
        shutil.rmtree(root / name)
    for name in KEPT:
        (root / name / "log.txt").write_text(succeed(federation.steward(name, "log")), "utf-8")
    # So that the manifest also has a site on the link, and a key file has been rotated.
    federation.found("late", 30)
    succeed(federation.steward("late", "rotate", "--yes"))
    federation.operate("add", root / "late" / "enrolment.json", "--replace")
    (root / "fingerprint.txt").write_text(federation.fingerprint)


def _give_its_own_codes(site: Path) -> None:
    rows = pd.read_csv(site / "rows.csv").rename_axis("person")
    rows[["y"]].to_csv(site / "outcomes.csv")
    own = rows.assign(age_in_decades=rows.age / 10, sex=rows.sex.replace("F", "K"), consent="Y")
    own.drop(columns=["age", "y"]).to_csv(site / "rows.csv")
    (site / "site.toml").write_text(MAPPED)


def _run_keeping_the_letters(federation: Institutions, plan: Path, letters: Path) -> None:
    where = "--federation", federation.folder, "--mailbox", federation.mailbox
    while (ran := trialweave("run", plan, "--out", plan.parent / "run", *where)).status == 3:
        requests = list(federation.mailbox.glob("*.request"))
        assert requests, ran.err
        for request in requests:
            assert not request.with_suffix(".reply").exists(), ran.err
            site = json.loads(request.read_bytes())["site"]
            succeed(federation.steward(site, "answer", request, "--yes", "--by", "a test"))
        shutil.copytree(federation.mailbox, letters, dirs_exist_ok=True)
    succeed(ran)
    # Sealed bytes do not compress, so only one site's letters are kept.
    for letter in letters.iterdir():
        if not letter.name.startswith("oslo"):
            letter.unlink()
    # The rest is written again from these.
    for path in (plan.parent / "run").iterdir():
        if path.name not in ("journal", "results.json"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _write_predictions(root: Path) -> None:
    profiles = pd.DataFrame(
        {"age": [45, 60, 75], "sex": ["F", "M", "F"], "year": 2000, "site": ["oslo", "leeds", None]}
    )
    profiles.to_csv(root / "profiles.csv", index=False)
    (root / "predictions").mkdir()
    results = Results.load(root / "run")
    for name, result in results.succeeded.items():
        if hasattr(method_module(result.method), "predict") and result.sites_used:
            effects = results.predict(root / "profiles.csv", name)
            effects.to_csv(root / "predictions" / f"{name}.csv", index=False)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        write_sample(Path(scratch))
        print(shutil.make_archive(str(SAMPLES / version("trialweave")), "xztar", scratch))
