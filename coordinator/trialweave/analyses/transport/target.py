"""What a target says of itself and of the trials' models, whether it is sites or a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from trialweave.analyses.steps import Failure, Steps, ask
from trialweave.analyses.transport.populations import Comparison, merge
from trialweave_protocol.features import Feature, Features
from trialweave_protocol.messages import Statement
from trialweave_protocol.operations.summarise import Evaluate
from trialweave_protocol.operations.weigh import Trend
from trialweave_protocol.plan.transport import Transport
from trialweave_protocol.variables import Range, Selection
from trialweave_protocol.wire import Floats


@dataclass(frozen=True)
class Description:
    n: int
    means: Floats  # of the terms and features
    features: Features | None = None
    # Of those columns, then of each model's effect, then of each one's control. A table has none.
    covariance: Floats | None = None
    models: dict[str, Floats] = field(default_factory=dict)  # each trial's two averages
    shuffled: tuple[str, ...] = ()


def in_words(options: Transport) -> str:
    if options.table:
        return "the published population"
    sites, filters = options.people.sites, options.people.cohort
    where = " and ".join(f"{column} {_allowed(allowed)}" for column, allowed in filters.items())
    return (", ".join(sites) if sites else "the sites' people") + f" with {where}" * bool(where)


def _allowed(allowed: Selection) -> str:
    if not isinstance(allowed, Range):
        return " or ".join(map(str, allowed))
    ends = {"from": allowed.min, "up to": allowed.max}
    return " ".join(f"{word} {end:g}" for word, end in ends.items() if end is not None)


def cannot_answer(reasons: Mapping[str, str]) -> Failure:
    listed = "; ".join(f"{name}: {reason}" for name, reason in list(reasons.items())[:3])
    return Failure(
        f"The target cannot answer ({listed or 'the plan names no site for it'}). Check that its "
        "sites have every covariate, and enough people who pass its cohort filter."
    )


def evaluate(
    request: Evaluate, parts: Sequence[str], models: Mapping[str, Statement]
) -> Steps[Description]:
    """Only the features and models that every part can speak for are kept."""
    request = request.model_copy(update={"models": tuple(models.values())})
    answers = yield from ask(dict.fromkeys(parts, request))
    if answers.refused or not parts:
        raise cannot_answer(answers.reasons)
    given = list(answers.given.values())
    sizes = [each.n for each in given]
    means, covariance = merge(
        sizes,
        [np.hstack([each.means, each.treated - each.control, each.control]) for each in given],
        [each.covariance for each in given],
    )
    terms, width, features = len(request.rows.terms), len(given[0].means), request.features
    extra = list(range(width - terms))
    if features and not request.membership:
        extra = [f for f in extra if not any(f in each.withheld_features for each in given)]
        features = features.only(extra)
    columns = [*range(terms), *(terms + feature for feature in extra)]
    evaluated = {
        name: [width + position, width + len(models) + position]
        for position, name in enumerate(models)
        if not any(position in each.withheld for each in given)
    }
    kept = [*columns, *(pair[part] for part in (0, 1) for pair in evaluated.values())]
    return Description(
        n=sum(sizes),
        means=means[columns],
        features=features,
        covariance=covariance[np.ix_(kept, kept)],
        models={name: means[pair] @ [[1, 0], [1, 1]] for name, pair in evaluated.items()},
        shuffled=tuple(sorted({name for each in given for name in each.shuffled})),
    )


def published(comparison: Comparison, curved: bool) -> Description:
    """A standard deviation in the table gives the mean of that term's square."""
    target = comparison.target
    known = [term for term in comparison.measurements() if curved and target.deviations[term] > 0]
    squares = tuple(Feature("product", term, term) for term in known)
    features = comparison.scaling().model_copy(update={"listed": squares})
    means = np.append(target.means, np.square(target.deviations / comparison.spreads)[known])
    return Description(target.n, means, features)


def assumed_covariance(
    description: Description, comparison: Comparison, trends: Sequence[Trend]
) -> Floats:
    """For a table: its own spreads, normal squares, and the correlations within the trials."""
    terms = len(comparison.rows.terms)
    root = np.vstack([trend.root[:, :terms] for trend in trends])
    root = root / np.where(root.any(axis=0), np.linalg.norm(root, axis=0), 1)
    correlation = np.eye(len(description.means))
    correlation[:terms, :terms] = root.T @ root
    np.fill_diagonal(correlation, 1)
    deviations = np.append(comparison.target_deviations, np.sqrt(2) * description.means[terms:])
    return correlation * np.outer(deviations, deviations)
