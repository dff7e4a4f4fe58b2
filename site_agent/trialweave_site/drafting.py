"""A first site.toml, for the steward to edit."""

import json
import os
from pathlib import Path

from trialweave_tables import read_table

_TEMPLATE = """\
format = 1
name = {name}
policy = "standard"     # or "strict", which protects groups of up to 10 people instead of 4
review = false          # true holds every answer until you release it
budget = 1000           # the most answers that a trial may ever give

[data]
file = {file}
# id = "USUBJID"        # a column that names each person; duplicates are refused
# trial = "STUDYID"     # if the file holds several trials

# Plans may use only the variables listed here, and only once you approve them.
# Delete the lines of any that no plan should use. To rename, recode or convert one:
# SEX = {{ column = "GENDER", recode = {{ Female = "F", Male = "M" }} }}
# WEIGHT = {{ column = "WT_LB", multiply = 0.45359237, unit = "kg", missing = [999] }}
[variables]
"""


def draft_settings(folder: Path, name: str, data: Path | None) -> str:
    columns = read_table(data).columns if data else ()
    file = os.path.relpath(data, folder) if data else "data.csv"
    head = _TEMPLATE.format(name=_quoted(name), file=_quoted(file))
    return head + "".join(
        f"{_quoted(column)} = {{}}\n" for column in dict.fromkeys(columns) if column
    )


def _quoted(text: str) -> str:
    # JSON's escapes are all TOML's too.
    return json.dumps(text, ensure_ascii=False)
