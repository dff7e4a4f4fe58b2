"""Meta-analyses of regressions, whose `treatment:…` terms say how the effect varies."""

from trialweave.report.account import LEVEL, Account, evidence, extra
from trialweave.report.formats import listed, p_clause, significant

_INTERACTION = "treatment:"


class RegressionAccount(Account):
    def is_central(self, key: str) -> bool:
        return super().is_central(key) or key.startswith(_INTERACTION)

    def label(self, key: str) -> str:
        if key.startswith(_INTERACTION):
            change = f"Ratio of {self.measure.name}s" if self.measure.ratio else "Change in effect"
            return f"{change} {self._step(key.removeprefix(_INTERACTION))}"
        if key != "treatment":
            return super().label(key)
        point = [
            f"{name} = {value if isinstance(value, str) else significant(value, 4)}"
            for name, value in (extra(self.result.estimates[key], "at") or {}).items()
        ]
        return f"Effect at {', '.join(point)}" if point else "Effect of treatment"

    def variation(self) -> list[str]:
        interactions = {
            key.removeprefix(_INTERACTION): estimate
            for key, estimate in self.result.estimates.items()
            if key.startswith(_INTERACTION)
        }
        change = "is multiplied by" if self.measure.ratio else "changes by"
        sentences, found = [], set()
        for term, estimate in interactions.items():
            if estimate.p < 2 * LEVEL:
                found.add(self._variable(term))
                sentences.append(
                    f"There is {evidence(estimate.p)} that the effect varies with "
                    f"{self._variable(term)} ({p_clause(estimate.p)}): {self._step(term)}, the "
                    f"{self.measure.name} {change} {self.measure.phrase(estimate)}."
                )
        if found and len(interactions) > 1:
            sentences.append(
                f"The p-values do not allow for testing {len(interactions)} interactions."
            )
        if found and self._between_trials:
            sentences.append(
                "This draws on differences between trials, so may not hold for people."
            )
        variables = dict.fromkeys(map(self._variable, interactions))
        if others := [name for name in variables if name not in found]:
            sentences.append(
                f"There is no evidence that the effect varies with {listed(others, 'or')}."
            )
        return sentences

    @property
    def _between_trials(self) -> bool:
        """Whether an interaction draws on differences between trials, which are not randomised."""
        return self.result.method == "aggregate" or extra(self.options, "centering") == "none"

    def _variable(self, term: str) -> str:
        return self.terms[term].variable if term in self.terms else term

    def _step(self, term: str) -> str:
        if term not in self.terms:
            return f"per unit of {term}"
        name, covariate, level = self.terms[term]
        if level is not None:
            return f"for {name} = {level} against {covariate.level_names[0]}"
        if covariate.scale == 1:
            return f"per {covariate.unit or 'unit'} of {name}"
        return f"per {significant(covariate.scale, 6)} {covariate.unit or 'units'} of {name}"
