"""What a trial says once its steward has approved a plan, before it releases anything."""

from typing import Literal, get_args

from trialweave_protocol.errors import Code
from trialweave_protocol.harmonisation import Harmonisation
from trialweave_protocol.messages import Trial
from trialweave_protocol.permits import PolicyName
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Wire

STANDING = "standing"
DISCLOSES = (
    "The policy in force; which variables the site renames, recodes or converts, with any factor "
    "but none of its own names or codes; whether each trial can answer each regression alone or "
    "only in a pool; which analyses it has no rows for; a shorter horizon, where its follow-up "
    "does not reach the plan's; and, if it is large enough to anchor a pool, its size to a power "
    "of two and the names of the terms that it would withhold."
)

Role = Literal["alone", "either", "pooled"]


class Withheld(Wire):
    """Regression terms that are left out. The name does not tell a small count from none."""

    main: tuple[str, ...] = ()
    interactions: tuple[str, ...] = ()

    def kept_interactions(self, rows: Rows) -> tuple[str, ...]:
        return tuple(term for term in rows.moderating_terms if term not in self.interactions)

    def lost_moderators(self, rows: Rows) -> list[str]:
        """Those with no interaction left."""
        gone = set(self.interactions)
        return [name for name in rows.moderators if gone.issuperset(rows.terms_of([name]))]

    def width(self, rows: Rows) -> int:
        """The number of coefficients in the model with interactions."""
        return 2 + len(rows.terms) - len(self.main) + len(self.kept_interactions(rows))


class Standing(Wire):
    policy: PolicyName
    # In the plan's regressions. "either" can answer alone, but only by withholding a moderator.
    role: Role
    # The next four are keyed by the digest of the rows.
    needs: dict[str, Role] = {}  # each regression's role, where it is not "alone"
    absent: dict[str, Code] = {}
    anchors: dict[str, Withheld] = {}
    horizons: dict[str, float] = {}  # a share of the plan's, where that one is out of reach
    size: int = 0
    smallest_pool: int = 2
    earlier_pool: tuple[Trial, ...] = ()  # the only roster that it can still join
    harmonised: dict[str, Harmonisation] = {}  # by variable

    def shelters(self, member: PolicyName) -> bool:
        """Whether it may anchor a trial under that policy, which takes none looser than its own."""
        by_tightness = get_args(PolicyName)
        return by_tightness.index(self.policy) >= by_tightness.index(member)
