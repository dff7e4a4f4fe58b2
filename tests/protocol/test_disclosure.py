"""The page for ethics boards has every operation. To write its table afresh, run this file."""

import re
from pathlib import Path

import pytest

from trialweave_protocol.operations import requests, standing
from trialweave_protocol.operations.base import SteeredRequest, TotalRequest
from trialweave_site.operations import computation

PAGE = Path(__file__).parents[2] / "docs" / "disclosure.md"
KINDS = {SteeredRequest: "Steered sum", TotalRequest: "Fixed sum", object: "Fixed"}


def table():
    rows = [("standing", "Fixed", standing.DISCLOSES)]
    for name, request in requests().items():
        kind = next(words for base, words in KINDS.items() if issubclass(request, base))
        masked = r"^Nothing that can be read by itself\. "
        rows.append((name, kind, re.sub(masked, "Masked. ", request.discloses)))
    lines = [f"| `{name}` | {kind} | {text} |" for name, kind, text in sorted(rows, key=order)]
    return "\n".join(
        ["| Operation | Kind | What it discloses |", "| --- | --- | --- |", *lines, ""]
    )


def order(row):
    return row[0] != "standing", row[1], row[0]


@pytest.mark.parametrize("operation", requests())
def test_every_operation_is_computed(operation):
    assert callable(computation(operation))


def test_the_page_says_what_each_request_says_of_itself():
    assert table() in PAGE.read_text(encoding="utf-8")


if __name__ == "__main__":
    text = re.sub(r"\| Operation \|.*\n(\|.*\n)*", lambda _: table(), PAGE.read_text("utf-8"))
    PAGE.write_text(text, "utf-8")
