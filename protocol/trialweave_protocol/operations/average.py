"""The average effect of trials that cannot give theirs alone."""

from trialweave_protocol.operations.base import MaskedRequest


class SumAverage(MaskedRequest):
    """The sum holds the number of people n, n times the effect, and n² times its variance."""

    operation = "sum-average"
    discloses = (
        "Only where some trial is too small to answer alone: nothing that can be read by itself. "
        "Added to the other trials' shares, of which one is large, it gives their number of "
        "people, their average effect and its variance."
    )
