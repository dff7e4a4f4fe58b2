from pathlib import Path

import pytest

from trialweave_protocol.operations import requests
from trialweave_site.operations import computation

PAGE = (Path(__file__).parents[2] / "docs" / "disclosure.md").read_text()


@pytest.mark.parametrize("operation", requests())
def test_every_operation_is_computed_and_told_to_the_steward(operation):
    assert computation(operation).__name__ == operation.replace("-", "_")
    assert f"`{operation}`" in PAGE
