"""A first site.toml, for the steward to edit."""

from pathlib import Path

from trialweave_tables import read_table
from trialweave_tables.drafts import assignment, inline
from trialweave_tables.stored import path_from

_TEMPLATE = """\
format = 1
name = {name}
policy = "standard"     # or "strict", with more noise, and 11 people an arm to answer alone
review = false          # true holds every answer until you release it
budget = 1000           # the most answers that a trial may ever give
privacy_budget = 3      # the most μ over all plans: nine analyses at μ = 1

[data]
file = {file}
# id = "USUBJID"        # a column that names each person; duplicates are refused
# trial = "STUDYID"     # if the file holds several trials
# visit = "AVISIT"      # with `id`, if the file has a row for each visit

# Plans may use only the variables listed here, and only once you approve them.
# Delete the lines of any that no plan should use. To rename, recode or convert one:
# SEX = {{ column = "GENDER", recode = {{ Female = "F", Male = "M" }} }}
# WEIGHT = {{ column = "WT_LB", multiply = 0.45359237, unit = "kg", missing = [999] }}
[variables]
"""


def draft_settings(folder: Path, name: str, data: Path | None) -> str:
    columns = dict.fromkeys(filter(None, read_table(data).columns if data else ()))
    file = path_from(folder, data) if data else "data.csv"
    head = _TEMPLATE.format(name=inline(name), file=inline(file))
    return head + "".join(assignment(column, {}) + "\n" for column in columns)
