"""A first plan, drafted from sample files, with each guess marked."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from trialweave.drafting import roles, words
from trialweave.drafting.columns import Column, columns_of, named, values_of
from trialweave.drafting.roles import Guess
from trialweave_protocol.errors import InputError
from trialweave_protocol.variables import MOST_COVARIATES
from trialweave_site.samples import differing_by_arm, read_samples
from trialweave_tables.cells import fold_name
from trialweave_tables.drafts import assignment, comment
from trialweave_tables.layout import names_an_id

_MOST_MODERATORS = 2

_WORDS = (
    "# So that the findings can say who gains, name the outcome and say which way is better.",
    "# Where it is an event, name the event; lower then means rarer and later.",
    '# label = "..."',
    '# better = "lower"',
)


def draft_plan(paths: Sequence[Path], arm: str | None = None, result: str | None = None) -> str:
    """`arm` and `result` name the columns of the treatment and the outcome, in place of guesses."""
    samples = dict(read_samples(paths))
    columns = columns_of(samples)
    treatment = roles.as_told(columns, arm, "treatment") if arm else roles.treatment_among(columns)
    outcome = roles.as_told(columns, result, "outcome") if result else None
    outcome = outcome or (treatment and roles.outcome_among(columns, treatment.column))
    if not (treatment and outcome):
        lacking = "outcome" if treatment else "treatment"
        raise InputError(
            f"{named(map(str, paths))}: no column looks like the {lacking}. Give files with a row "
            f"per person, or --{lacking} COLUMN. They have {named(c.name for c in columns)}."
        )
    if treatment.column is outcome.column:
        raise InputError(f"{outcome.column.name!r} cannot be both the treatment and the outcome.")
    visits, exposure = roles.visits_of(outcome, columns), roles.exposure_of(outcome, columns)
    needed = [treatment.column, outcome.column, *visits.values()]
    needed += filter(None, [outcome.status, exposure])
    trials = [site for site in samples if all(site in column.files for column in needed)]
    targets = [site for site in samples if not any(site in column.files for column in needed)]
    if not trials:
        names = named(column.name for column in needed)
        raise InputError(f"No file has all of {names}. Name --treatment and --outcome.")
    unusable = {
        column.name: roles.why_unusable(column) for column in columns if column not in needed
    }
    differing = differing_by_arm(paths, treatment.column.name)
    doubts = {
        column: _doubt(column, columns, trials, [treatment, outcome], differing)
        for column in columns
        if column not in needed and not unusable[column.name]
    }
    covariates = [column for column, doubt in doubts.items() if not doubt][:MOST_COVARIATES]
    sections = [
        _opening(samples, columns),
        _treatment(treatment),
        _repeated(outcome, visits) if visits else _outcome(outcome, exposure),
        _WORDS,
        _covariates(doubts, covariates),
        _left_out(unusable),
        *_analyses(outcome, covariates, samples, trials, targets),
    ]
    return "\n\n".join(filter(None, map("\n".join, sections))) + "\n"


def _doubt(
    column: Column,
    columns: Sequence[Column],
    trials: Sequence[str],
    given: Sequence[Guess],
    differing: Collection[str],
) -> str | None:
    """Why a column is offered as a covariate only in a comment."""
    if lacking := [site for site in trials if site not in column.files]:
        return f"CHECK: not in {named(lacking)}"
    if column.is_category and column.codes_differ:
        return "CHECK: its codes differ"
    for other in columns:
        # Such as CDISC's RACEN, which is RACE in numbers.
        if (
            column.name[:-1] == other.name
            and column.counts
            and sorted(column.counts.values()) == sorted(other.counts.values())
        ):
            return f"GUESS: repeats {other.name}"
    if not roles.seems_baseline(column, columns, given):
        return "GUESS: may not be baseline"
    if fold_name(column.name) in differing and not words.BASELINE.search(column.words):
        return "GUESS: may not be baseline, as the arms differ in it"
    return None


def _checks(*columns: Column) -> Iterator[str]:
    for column in columns:
        for note in column.differences():
            yield from comment(f"CHECK: {note}")


def _guess(role: str, guess: Guess) -> list[str]:
    rivals = f" It could also be {named(c.name for c in guess.rivals)}." if guess.rivals else ""
    return comment(f"GUESS: the {role}, from {guess.reason}.{rivals}" * bool(guess.reason))


def _guessed(key: str, value: object) -> Iterator[str]:
    if value:
        yield f"{assignment(key, value)}  # GUESS"


def _opening(sites: Collection[str], columns: Sequence[Column]) -> Iterator[str]:
    yield from comment(
        f"A draft from {named(sites)}. Read each line marked GUESS or CHECK: only you know what "
        "the columns mean. Stewards and the report will show this plan and the codes in it."
    )
    for column in columns:
        repeats = [site for site, each in column.files.items() if 1 < each.n_distinct < each.n]
        if names_an_id(column.name) and repeats:
            yield from comment(
                f"CHECK: {column.name} repeats in {named(repeats)}, and each row counts as a "
                "person. Keep one row for each, under [cohort] or with `keep` in a site.toml. To "
                "analyse every visit, give `id` and `visit` in a site.toml, and draft from that."
            )
    yield assignment("title", "Untitled plan")


def _treatment(guess: Guess) -> Iterator[str]:
    column = guess.column
    yield "[treatment]"
    yield from _guess("treatment", guess)
    yield from _checks(column)
    yield assignment("column", column.name)
    for key, levels in zip(["treated", "control", "ignore"], roles.arms_of(column), strict=True):
        yield from _guessed(key, values_of(levels))
    yield from _guessed("missing", column.missing)


def _outcome(guess: Guess, exposure: Column | None) -> Iterator[str]:
    column, coded = guess.column, guess.status or guess.column
    yield "[outcome]"
    yield from _guess("outcome", guess)
    yield from _checks(*dict.fromkeys([column, coded]))
    if guess.status and column.missing:
        codes = named(map(str, column.missing))
        yield from comment(
            f"CHECK: {column.name} holds {codes}. List any missing code in a site.toml."
        )
    yield assignment("column", column.name)
    kind = "survival" if guess.status else "continuous" if column.is_score else "binary"
    if not guess.status and roles.is_count(column):
        kind = "count"
    elif kind == "continuous" and not column.is_number:
        kind = "ordinal"
    yield from _guessed("type", kind)
    if kind == "ordinal":
        yield from _guessed("levels", _levels(column))
    yield from _guessed("exposure", exposure and exposure.name)
    if guess.status:
        yield from _guessed("status", coded.name)
    if kind in ("binary", "survival"):
        for key, levels in zip(["event", "no_event"], roles.events_of(coded), strict=True):
            yield from _guessed(key, values_of(levels))
    yield from _guessed("missing", coded.missing)


def _repeated(guess: Guess, visits: Mapping[str, Column]) -> Iterator[str]:
    yield "[outcome]"
    yield from _guess("outcome", guess)
    yield from _checks(*visits.values())
    yield from _guessed("type", "repeated")
    yield from _guessed("columns", {visit: column.name for visit, column in visits.items()})
    told = [
        visit for visit, column in visits.items() if column is guess.column and not guess.reason
    ]
    yield from _guessed("at", told[0] if told else list(visits)[-1])
    yield from _guessed("missing", [*dict.fromkeys(v for c in visits.values() for v in c.missing)])


def _levels(column: Column) -> list[object]:
    levels = [values_of([level]) for level in column.levels]
    return [level if len(level) > 1 else level[0] for level in levels]


def _covariates(doubts: Mapping[Column, str | None], chosen: Sequence[Column]) -> Iterator[str]:
    yield "[covariates]"
    yield from comment(
        "GUESS: each one's type, levels and missing codes, and that it was measured before "
        "randomisation. Delete any that was not, and take the # from others that were. The first "
        "level is the reference."
    )
    for column in [*chosen, *(column for column in doubts if column not in chosen)]:
        entry: dict[str, object] = {"type": "number" if column.is_number else "category"}
        if column.is_category:
            entry["levels"] = _levels(column)
        line = assignment(
            column.name, entry | ({"missing": column.missing} if column.missing else {})
        )
        if not (doubts[column] or "").startswith("GUESS"):
            yield from _checks(column)
        if column in chosen:
            yield line
        else:
            doubt = comment(doubts[column] or f"A plan takes {MOST_COVARIATES} covariates")
            yield "  ".join([f"# {line}", *doubt])


def _left_out(reasons: Mapping[str, str | None]) -> Iterator[str]:
    for reason in dict.fromkeys(filter(None, reasons.values())):
        names = ", ".join(name for name, own in reasons.items() if own == reason)
        yield from comment(f"GUESS: left out, as it {reason}: {names}")


def _analyses(
    outcome: Guess,
    covariates: Sequence[Column],
    sites: Collection[str],
    trials: Sequence[str],
    targets: Sequence[str],
) -> Iterator[list[str]]:
    shared = [each.name for each in covariates if set(targets) <= each.filled.keys()]
    carried = bool(targets and shared and not outcome.status)
    others = [site for site in sites if site not in trials and not (carried and site in targets)]
    where = [assignment("sites", trials)] if others else []
    if others:
        yield comment(
            f"CHECK: `sites` leaves out {named(others)}, for want of the treatment or the outcome. "
            "A site.toml can give a site's own name for a column."
        )
    moderators = [
        each.name
        for each in covariates
        if words.AGE_OR_SEX.search(each.words) and each.filled.keys() >= set(trials)
    ]
    yield [
        "[analyses.pooled]",
        'method = "two-stage"',
        *_guessed("moderators", moderators[:_MOST_MODERATORS]),
        *where,
    ]
    if covariates and not outcome.status:
        yield ["[analyses.who_benefits]", 'method = "cate"', *where]
    if carried:
        yield [
            "[analyses.in_the_target]",
            *comment(
                "GUESS: a file with no treatment or outcome is a population to carry the effect to."
            ),
            'method = "transport"',
            assignment("target", targets[0] if len(targets) == 1 else {"sites": targets}),
            assignment("covariates", shared),
            *where,
        ]
