"""The plan's words for its readers, on which no site's answer may depend."""

from collections.abc import Collection, Mapping
from typing import Annotated, Self

from pydantic import AfterValidator, Field

from trialweave_protocol.sections import Section, spelt, suggest

WORDING = frozenset({"label", "labels", "better"})


def _on_one_line(text: str) -> str:
    if not text.split():
        raise ValueError("a label is blank; give it words, or leave it out")
    return " ".join(text.split())


Label = Annotated[str, Field(max_length=200), AfterValidator(_on_one_line)]


class Worded(Section):
    """A variable whose keys in `WORDING` are for the report alone."""

    def unworded(self) -> Self:
        """As sites see it, so that a relabelled plan is no fresh look at the same people."""
        given = [key for key in WORDING if vars(self).get(key) is not None]
        return self.model_copy(update=dict.fromkeys(given)) if given else self


def by_name(
    labels: Mapping[str, str], codes: Mapping[str, Collection[object]], what: str
) -> dict[str, str]:
    """Labels under the names of arms or levels, for which a plan may write one of their codes."""
    names = {str(code): name for name, own in codes.items() for code in own}
    names |= {name: name for name in codes}
    named = {}
    for key, label in labels.items():
        if (name := names.get(spelt(key, names))) is None:
            raise ValueError(f"labels: there is no {what} {key!r}; {suggest(key, codes)}")
        if name in named:
            raise ValueError(f"labels: the {what} {name!r} has two; keep one")
        named[name] = label
    if len({named.get(name, name) for name in codes}) < len(codes):
        raise ValueError(f"labels: two {what}s would read the same; give each its own")
    return named
