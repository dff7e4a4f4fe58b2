import importlib
import pkgutil
from typing import get_args

from trialweave import analyses
from trialweave_protocol.wire import Wire


def descendants(kind):
    return [each for child in kind.__subclasses__() for each in (child, *descendants(child))]


def test_whatever_results_json_leaves_out_as_none_is_read_back_as_none():
    for module in pkgutil.walk_packages(analyses.__path__, "trialweave.analyses."):
        importlib.import_module(module.name)
    optional = {
        f"{kind.__name__}.{name}": field.default
        for kind in descendants(Wire)
        if kind.__module__.startswith(("trialweave.analyses", "trialweave.checks"))
        for name, field in kind.model_fields.items()
        if type(None) in get_args(field.annotation)
    }
    assert "Estimate.df" in optional
    assert [name for name, default in optional.items() if default is not None] == []
