"""The trials that have approved a plan, as analyses see them."""

from collections import Counter
from collections.abc import Iterable, Sequence

from trialweave_protocol.envelopes import read
from trialweave_protocol.errors import Code
from trialweave_protocol.messages import Statement
from trialweave_protocol.operations.standing import Standing
from trialweave_protocol.permits import Contract, Sites
from trialweave_protocol.variables import Rows


class Federation:
    """A trial goes by its label, or by its site's name where it has none."""

    def __init__(self, contract: Contract, statements: Sequence[Statement]) -> None:
        ordered = sorted(statements, key=lambda each: (each.trial.site, each.trial.label))
        uses = Counter(each.trial.label or each.trial.site for each in ordered)
        self.contract = contract
        self.signed = {
            (each.trial.label if uses[each.trial.label] == 1 else str(each.trial)): each
            for each in ordered
        }
        self.trials = {name: each.trial for name, each in self.signed.items()}
        self.standings = {
            name: read(Standing, each.answer) for name, each in self.signed.items() if each.answer
        }

    def taking_part(self, rows: Rows, sites: Sites) -> tuple[list[str], dict[str, str]]:
        """The trials at these sites that have such rows, and the others' reasons."""
        present, absent, digest = [], {}, rows.digest()
        for name, statement in self.signed.items():
            if sites.includes(statement.trial.site):
                code = statement.refusal or self.standings[name].absent.get(digest)
                if code is None:
                    present.append(name)
                elif code != Code.NOT_A_TRIAL:
                    absent[name] = code.meaning
        return present, absent

    def sites_of(self, trials: Iterable[str]) -> list[str]:
        return sorted({self.trials[name].site for name in trials})
