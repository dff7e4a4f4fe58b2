"""Transport with the real operations and noise, but without envelopes, for speed."""

from direct_sites import analysed
from simulated import COVARIATES, plan


def moved(sites, *, binary=False, covariates=COVARIATES, policy="standard", strata=(), **options):
    """To `clinic`. A failure is raised."""
    analysis = {"method": "transport", "target": "clinic", **options}
    whole = plan(binary=binary, covariates=covariates, only=analysis)
    whole["treatment"]["strata"] = strata
    return analysed(whole, sites, policy)["only"].model_dump(mode="json", exclude_none=True)


def effect(result, key="doubly_robust"):
    return result["estimates"][key]


def assert_near(estimate, truth, largest_se):
    assert estimate["se"] < largest_se
    assert abs(estimate["estimate"] - truth) < 3 * estimate["se"]
