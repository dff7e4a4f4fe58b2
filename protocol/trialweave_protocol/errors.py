"""The two kinds of failure: bad input, told to its owner, and a refusal, sent as a fixed code."""

from enum import StrEnum


class InputError(Exception):
    """Bad input. The message names the file, the column and the cure, and never leaves a site."""


def is_later(format_: object) -> bool:
    """Whether a stored file's `format` is one that only a later version writes."""
    return isinstance(format_, int) and format_ > 1


def later_version(source: object) -> InputError:
    return InputError(f"{source} is in the format of a later version. Upgrade trialweave.")


def message_of(error: InputError | OSError) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}. Check the path and its permissions."
    return str(error)


class Code(StrEnum):
    """All that a site says about a request that it does not answer."""

    NOT_APPROVED = "not-approved"
    EXPIRED = "expired"
    REVOKED = "revoked"
    DATA_CHANGED = "data-changed"
    USED_UP = "used-up"
    OTHER_DATA = "other-data"
    NOT_PERMITTED = "not-permitted"
    BAD_MESSAGE = "bad-message"
    OTHER_MANIFEST = "other-manifest"
    LATER_MANIFEST = "later-manifest"
    REPLAYED = "replayed"
    HELD = "held"
    DECLINED = "declined"
    NOT_COLLECTED = "not-collected"
    NOT_A_TRIAL = "not-a-trial"
    NOBODY = "nobody"  # this, and the two below it, stand only in records of format 1
    CONFLICT = "conflict"
    NO_OVERLAP = "no-overlap"
    SPENT = "spent"
    TOO_SMALL = "too-small"
    TOO_FEW_SITES = "too-few-sites"
    ONE_ARM = "one-arm"
    SHORT_FOLLOW_UP = "short-follow-up"
    NOT_ESTIMABLE = "not-estimable"
    SITE_FAULT = "site-fault"

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


_MEANINGS = {
    Code.NOT_APPROVED: "the site has no current approval of this plan; its steward must give one",
    Code.EXPIRED: "the site's approval has expired; its steward must approve the plan again",
    Code.REVOKED: "the site's steward has revoked the plan, and only they can approve it again",
    Code.DATA_CHANGED: (
        "the site's data or policy changed after approval; its steward must approve the plan again"
    ),
    Code.USED_UP: (
        "the sites or their data have changed more often than one approval covers; its steward "
        "must approve the plan again"
    ),
    Code.OTHER_DATA: (
        "the site's data have changed since this run began; run the plan in a new output folder"
    ),
    Code.NOT_PERMITTED: "the request is outside the approved permits",
    Code.BAD_MESSAGE: "the message was damaged, not the coordinator's, or from a later version",
    Code.OTHER_MANIFEST: (
        "the site has not joined the federation's current manifest; its steward must join it"
    ),
    Code.LATER_MANIFEST: (
        "the site has joined a later manifest than this run's; get the operator's current one, "
        "and run the plan in a new output folder"
    ),
    Code.REPLAYED: "the site had already seen this envelope",
    Code.HELD: "the answer awaits the steward's review",
    Code.DECLINED: "the steward refused to release the answer",
    Code.NOT_COLLECTED: "a variable of this analysis is not collected at the site",
    Code.NOT_A_TRIAL: "the site is a target, with no treatment or outcome",
    Code.NOBODY: "nobody at the site passes the plan's cohort filters",
    Code.SPENT: (
        "the site's budget does not cover this; its steward must raise it or revoke another plan, "
        "and approve this one again"
    ),
    Code.TOO_SMALL: "too few people to release safely",
    Code.TOO_FEW_SITES: "the site's policy demands more sites than the analysis has",
    Code.CONFLICT: "the answer would reveal too much beside an earlier release",
    Code.ONE_ARM: "it has only one of the two arms compared",
    Code.SHORT_FOLLOW_UP: "an arm's follow-up ends before the horizon",
    Code.NOT_ESTIMABLE: "no finite estimate (no events, separation or a constant variable)",
    Code.NO_OVERLAP: "the trial's participants cannot be weighted to match the target",
    Code.SITE_FAULT: "the site could not compute the answer; its steward's log says why",
}


class Refusal(Exception):
    """Raised by a check at a site. Only `code` leaves; `detail` goes to the site's own log."""

    def __init__(self, code: Code, detail: str = "") -> None:
        super().__init__(detail or code.meaning)
        self.code = code
        self.detail = detail or code.meaning


class NotCollected(Refusal):
    """The variable's name, which is the plan's, leaves too."""

    def __init__(self, variable: str, why: str) -> None:
        super().__init__(Code.NOT_COLLECTED, f"{variable} {why}")
        self.variable = variable
