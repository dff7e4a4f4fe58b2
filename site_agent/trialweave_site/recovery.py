"""Backups, and the way back from lost keys or a lost ledger.

Whatever left after the last record that survives is unknown, so it is counted at its most.
"""

import io
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from trialweave_protocol.charter import MANIFEST
from trialweave_protocol.errors import InputError, later_version
from trialweave_protocol.keys import PrivateKeys
from trialweave_protocol.permits import Contract
from trialweave_protocol.policies import MOST_EPOCHS
from trialweave_site.membership import UPDATE, rotate
from trialweave_site.release.approval import prepare, reservation, revoke
from trialweave_site.release.audit import Entry, LedgerError
from trialweave_site.release.exposure import disclosed
from trialweave_site.release.ledger_file import Ledger
from trialweave_site.settings import SETTINGS, Settings
from trialweave_site.site import LEDGER, Site, ledger_in, ledger_of
from trialweave_tables.files import MOST_BYTES, opening
from trialweave_tables.keyfiles import KEYS
from trialweave_tables.stored import read_stored, write_whole

_FORMAT, _VERSION = "format", b"1\n"
_MEMBERS = KEYS, LEDGER, SETTINGS, MANIFEST, UPDATE
_ASK = (
    "Nothing was changed. {} The analyst can tell you which plans you have approved{}. Name each "
    "with --approved PLAN, then add --no-other-plans. They will count as having spent all that "
    "they could."
)


def back_up(folder: Path, target: Path, by: str) -> Path:
    """Into a new file. Given a folder, the file is named for the time."""
    if target.is_dir():
        target /= f"trialweave-backup-{datetime.now(UTC):%Y-%m-%d-%H%M%S}.zip"
    if target.exists():
        raise InputError(f"{target} exists, and was left as it is. Choose another name.")
    if not target.parent.is_dir():
        raise InputError(f"{target.parent} is not a folder. Check the path.")
    ledger = ledger_of(folder)
    with ledger.transaction() as transaction:
        # A damaged ledger must not pass for a good backup.
        transaction.verify()
        transaction.audit.append("backup", detail=f"to {target}, by {by}")
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_FORMAT, _VERSION)
        for name in (name for name in _MEMBERS if (folder / name).exists()):
            archive.writestr(
                name, ledger.snapshot() if name == LEDGER else (folder / name).read_bytes()
            )
    write_whole(target, content.getvalue(), private=True)
    return target


@dataclass(frozen=True)
class _Copy:
    """A ledger whose log verifies."""

    ledger: Ledger
    entries: list[Entry]
    reaches_tally: bool


def restore(
    folder: Path, backup: Path | None, approved: Sequence[Contract], no_others: bool, by: str
) -> list[str]:
    """Make the site work again from all that survives, and say what was done.

    `approved` are the plans approved since the last surviving record. With `no_others`, the
    steward declares that there were no more.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".restore-", dir=folder) as scratch:
        saved, new = Path(scratch, "saved"), Path(scratch, "new")
        new.mkdir()
        if backup:
            _unpack(backup, saved)
        settings = folder if (folder / SETTINGS).exists() or not backup else saved
        Settings.read(settings)
        own_keys, saved_keys = _keys(folder), _keys(saved)
        if own_keys and saved_keys and own_keys.secret != saved_keys.secret:
            raise InputError(
                f"{backup} is of a site with other keys than {folder / KEYS}. Nothing was changed. "
                "Check the file, or restore it into a folder that has no keys."
            )
        keys = own_keys or saved_keys
        tally = Ledger(folder / LEDGER, b"").tally
        own, kept = (_verified(each, keys, tally) for each in (folder, saved))
        if backup and not kept:
            raise InputError(f"{backup} is damaged. Nothing was changed. Try another backup.")
        best = max(filter(None, (own, kept)), key=lambda copy: len(copy.entries), default=None)
        whole = best is not None and (best.reaches_tally if tally else best is own)
        if whole and best is own and own_keys and settings == folder:
            return ["The keys and the ledger are whole and up to date. Nothing was changed."]

        # Without keys no log verifies, but what it says was spent can only be believed.
        unverified = None if keys else _readable(folder, tally)
        if not (whole or no_others):
            raise InputError(_question(best, unverified))
        keys = keys or PrivateKeys.generate()
        write_whole(new / KEYS, keys.to_bytes(), private=True)
        ledger = ledger_in(new, keys)
        if best:
            write_whole(ledger.path, best.ledger.snapshot(), private=True)
        else:
            ledger.create()
        for name in (SETTINGS, MANIFEST, UPDATE):
            if (saved / name).exists() and not (folder / name).exists():
                write_whole(folder / name, (saved / name).read_bytes())
        done = [] if whole else list(_count_the_unknown(folder, new, unverified, approved, by))
        with ledger.transaction() as transaction:
            source = f"from {backup}" if backup else "with no backup"
            transaction.audit.append("restored", detail=" ".join([f"{source}, by {by}.", *done]))
        # The backup's keys may be those that were replaced because they had been stolen.
        since = best.entries[len(kept.entries) :] if best and kept else []
        stale = not own_keys and any(each.event == "keys rotated" for each in since)
        if stale:
            done += [f"Revoked {title!r}." for title in rotate(new, by)]
        done += _move_in(new, folder, own_keys is not None, whole and best is own)
    if stale or not (own_keys or saved_keys):
        done.append(
            "The site has new keys. Run `trialweave-site enrol`, have the operator add the file "
            "with --replace, and join the manifest that comes back."
        )
    return ["The site is restored." + " No record was lost." * whole, *done]


def _question(best: _Copy | None, unverified: Ledger | None) -> str:
    if unverified:
        return (
            "Nothing was changed. The keys are lost. If there is a backup, name it. If not, add "
            "--no-other-plans: the site gets new keys, and what its ledger records still counts."
        )
    if best:
        last = f"{best.entries[-1].time:%Y-%m-%d %H:%M} UTC"
        return _ASK.format(f"What left after {last} is on no record.", " or renewed since then")
    return _ASK.format("No usable ledger is here. If there is a backup, name it.", "")


def _count_the_unknown(
    folder: Path, new: Path, unverified: Ledger | None, approved: Sequence[Contract], by: str
) -> Iterator[str]:
    site = Site.open(folder, new)
    answers = 0
    squares: dict[str, float] = defaultdict(float)
    with site.ledger.transaction() as transaction:
        # One that has expired by now may have gone on answering after the last record.
        last, approvals = transaction.verify()[-1].time, transaction.approvals().values()
        live = [a for a in approvals if a.grants and not a.revoked and a.expires > last]
        told = transaction.disclosures([each.contract for each in live])
        trials = {*site.dataset.trials, *transaction.mu_spent()}
    for each in live:
        revoke(site.ledger, each.contract, by)
    if unverified:
        with unverified.transaction() as transaction:
            answers = transaction.budget_taken(dict.fromkeys(transaction.approvals(), 0))
            squares |= {trial: mu**2 for trial, mu in transaction.mu_spent().items()}
            told += transaction.disclosures()
        yield "What the old ledger records still counts. Approve each plan again."
    told += [each for contract in approved for each in disclosed(prepare(site, contract))]
    with site.ledger.transaction() as transaction:
        # One that was carried over from another can ask nothing more than that one.
        given = [a for a in live if any(g.given == a.contract for g in a.grants.values())]
        plans = [(replace(site, policy=a.policy), transaction.contract(a.contract)) for a in given]
        # The policy may have been looser then.
        plans += [(replace(site, policy="standard"), contract) for contract in approved]
        for then, contract in plans:
            calls, mu_squared = reservation(then, contract, transaction)
            # An approval lets each answer be drawn afresh so many times, as sites' data change.
            answers += MOST_EPOCHS * calls
            for trial in trials:
                squares[trial] += MOST_EPOCHS * mu_squared
            yield f"{contract.title!r} counts as fully spent, and needs a new approval."
        transaction.carry_over(answers, squares, told)
        mu = max(transaction.mu_spent().values(), default=0)
        spent = f"Spent in all: {transaction.budget_taken():,} answers, and μ = {mu:.2f}."
        transaction.audit.append("counted as spent", detail=spent)
    yield spent


def _move_in(new: Path, folder: Path, has_keys: bool, has_ledger: bool) -> list[str]:
    """Nothing is deleted. The tally goes last, so that a restore that is cut short is asked for
    again."""
    stamp, aside = f"{datetime.now(UTC):%Y-%m-%d-%H%M%S-%f}", []
    replaced = [KEYS] * (not has_keys) + [LEDGER, f"{LEDGER}-journal"] * (not has_ledger)
    for name in (name for name in replaced if (folder / name).exists()):
        aside.append((folder / name).rename(folder / f"before-{stamp}-{name}"))
    for name in [*[KEYS] * (not has_keys), LEDGER, Ledger(new / LEDGER, b"").tally_file.name]:
        (new / name).replace(folder / name)
    return [f"The file that was replaced is kept as {path}." for path in aside]


def _unpack(backup: Path, target: Path) -> None:
    target.mkdir()
    try:
        with opening(backup, MOST_BYTES), zipfile.ZipFile(backup) as archive:
            if archive.read(_FORMAT) != _VERSION:
                raise later_version(backup)
            for name in _MEMBERS:
                if name not in (MANIFEST, UPDATE) or name in archive.namelist():
                    write_whole(target / name, archive.read(name), private=True)
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError):
        raise InputError(f"{backup} is damaged, or is not a site's backup. Try another.") from None


def _keys(folder: Path) -> PrivateKeys | None:
    try:
        return read_stored(PrivateKeys, folder / KEYS, "a file of keys")
    except InputError:
        return None


def _verified(folder: Path, keys: PrivateKeys | None, tally: str) -> _Copy | None:
    if keys is None:
        return None
    ledger = replace(ledger_in(folder, keys), tallied=False)
    try:
        with ledger.transaction() as transaction:
            return _Copy(ledger, transaction.verify(), transaction.audit.has_link(tally))
    except LedgerError:
        return None


def _readable(folder: Path, tally: str) -> Ledger | None:
    ledger = Ledger(folder / LEDGER, b"", tallied=False)
    try:
        with ledger.transaction() as transaction:
            return ledger if not tally or transaction.audit.has_link(tally) else None
    except LedgerError:
        return None
