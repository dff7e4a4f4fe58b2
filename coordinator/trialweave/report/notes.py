"""Who took part and under what rules, in words that the summary and the page share."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from trialweave.analyses.results import AnalysisResult, Failed
from trialweave.report.formats import counted, listed
from trialweave.report.parts import extra


def absences(result: AnalysisResult | Failed) -> list[tuple[str, list[str]]]:
    """Each way of not taking part alone, and the sites that it applies to."""
    groups = defaultdict(list)
    if pooled := extra(result, "sites_pooled"):
        groups["Counted in the totals, but too small to be shown alone"] = pooled
    for site, reason in result.sites_left_out.items():
        groups[f"Left out ({reason})"].append(site)
    return list(groups.items())


def policies_in_use(policies: Mapping[str, str]) -> str:
    counts = Counter(policies.values()).most_common()
    return listed([f"{name} at {counted(n, 'site')}" for name, n in counts]) if counts else "none"


def open_policy_warning(policies: Mapping[str, str]) -> str | None:
    if count := sum(policy == "open" for policy in policies.values()):
        return (
            f"The open policy was in force at {counted(count, 'site')}. It adds none of the "
            "noise that protects people, so these results may identify someone. It is for "
            "public data only."
        )
    return None
