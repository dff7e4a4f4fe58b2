"""No differencing between plans: their people are the same, or differ by k or more an arm."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Flags, Integers
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.overlaps import NO_ARM, Overlaps

Hashes = NDArray[np.uint64]


@dataclass(frozen=True)
class EarlierRows:
    """The people behind another plan's answers, as keyed hashes whose lowest bit is the arm."""

    trial: str
    rows: Rows
    hashes: Hashes
    anchored: bool  # even the very same people would then reveal the anchor's share of a sum


def row_hashes(cohort: Cohort, key: bytes) -> Hashes:
    """A hash of each person's values, so that a corrected row counts as another person."""

    def encrypt(blocks: bytes) -> Hashes:
        cipher = Cipher(algorithms.AES(key), modes.ECB()).encryptor()
        return np.frombuffer(cipher.update(blocks), dtype="<u8")[::2]

    # Secret multipliers fold a row into one word, and a block cipher then hides the word.
    columns = [cohort.treatment, cohort.outcome, cohort.event * 1.0, *cohort.covariates.T]
    multipliers = encrypt(np.arange(2 * len(columns), dtype="<u8").tobytes()) | np.uint64(1)
    blocks = np.zeros((len(cohort), 2), dtype="<u8")
    for column, multiplier in zip(columns, multipliers, strict=True):
        bits = np.where(np.isnan(column), np.inf, column + 0.0).view(np.uint64)
        blocks[:, 0] += (bits ^ (bits >> np.uint64(32))) * multiplier
    return encrypt(blocks.tobytes()) & ~np.uint64(1) | cohort.treated.astype(np.uint64)


def a_few(among: Flags, arms: Integers, k: int, random: np.random.Generator) -> Flags:
    """From k to 2k−1 people of each arm. Who they are, and how many, stays secret."""
    chosen = np.zeros(len(among), dtype=bool)
    for arm in np.unique(arms[among]):
        candidates = random.permutation(np.flatnonzero(among & (arms == arm)))
        chosen[candidates[: random.integers(k, 2 * k)]] = True
    return chosen


def keep_apart(
    membership: Flags,
    overlaps: Overlaps,
    earlier: Sequence[EarlierRows],
    hashes_under: Callable[[Rows], Hashes | None],
    random: np.random.Generator,
) -> tuple[Flags, int]:
    """The plan's final row sets, and how many people were set aside because of earlier plans.

    `hashes_under` hashes today's file as an earlier plan read it, with 0 for a person whom it did
    not read. Where it cannot, nobody can be recognised, so a few are set aside to be safe.
    """
    arms, k = overlaps.arms, overlaps.k
    known = [(each, hashes_under(each.rows)) for each in earlier]
    suspect = membership.sum(axis=1) > 0 if any(now is None for _, now in known) else None
    set_aside = 0
    while True:
        if suspect is not None:
            aside = a_few(suspect, arms, k, random)
            membership = membership & ~aside[:, None]
            set_aside += int(aside.sum())
        membership = overlaps.merged(membership, random)
        suspect = next(
            (
                people
                for people in membership.T
                for then, now in known
                if now is not None and people.any() and _close(then, now[people], arms[people], k)
            ),
            None,
        )
        if suspect is None:
            return membership, set_aside


def _close(earlier: EarlierRows, hashes: Hashes, arms: Integers, k: int) -> bool:
    unread = hashes == 0
    values, position = np.unique(np.append(hashes[~unread], earlier.hashes), return_inverse=True)
    signs = np.repeat([1, -1], [len(hashes[~unread]), len(earlier.hashes)])
    differences = np.abs(np.bincount(position, signs, minlength=len(values)))
    by_arm = Counter(arms[unread].tolist())
    for arm in (0, 1):
        by_arm[arm] += int(differences[values % 2 == arm].sum())
    if by_arm.total() < k:
        return by_arm.total() > 0 or earlier.anchored
    both_have_arms = earlier.rows.treatment is not None and NO_ARM not in arms
    return both_have_arms and any(0 < by_arm[arm] < k for arm in (0, 1))
