"""The gate: every request comes in through it, and nothing leaves by any other way."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

from trialweave_numerics.regression import NotEstimable
from trialweave_protocol.envelopes import first_part, mark_of, seal, unseal_query
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.keys import Manifest
from trialweave_protocol.messages import Call, Query, Reply, Statement, Trial, fingerprint
from trialweave_protocol.noise import mu_of
from trialweave_protocol.operations.base import SteeredRequest
from trialweave_protocol.operations.standing import STANDING
from trialweave_protocol.policies import MOST_EPOCHS
from trialweave_protocol.wire import Wire
from trialweave_site.release.admission import Admitted, admit
from trialweave_site.release.answers import adding, in_the_clear, masked_share, noise_of
from trialweave_site.release.ledger import Approval, Charge, LedgerTransaction, State, Turn
from trialweave_site.release.proposals import approved
from trialweave_site.release.standing import lonely_rows, standing
from trialweave_site.release.study import Study
from trialweave_site.site import Site

_log = logging.getLogger("trialweave.site")

_KEPT_BACK = {"held": Code.HELD, "declined": Code.DECLINED}
_SLACK = 1 + 1e-9  # shares that add up to 1 may do so only to rounding


class Gate:
    def __init__(
        self,
        site: Site,
        manifest: Manifest,
        study: Study | None = None,
        keep: Callable[[str, LedgerTransaction], None] | None = None,
    ) -> None:
        """`study` saves reading the data again for a plan that has just been approved.

        `keep` is given any manifest that comes with a query, for the steward to decide on.
        """
        self._site, self._manifest, self._study, self._keep = site, manifest, study, keep
        with site.ledger.transaction() as transaction:
            transaction.verify()

    def handle(self, envelope: bytes) -> bytes:
        """The sealed reply. If it cannot be recorded first, this raises and nothing is sent."""
        site, asker, mark = self._site, self._manifest.coordinator, mark_of(envelope)
        with site.ledger.transaction() as transaction:
            contract = ""
            try:
                transaction.audit.analyst, query = unseal_query(envelope, self._manifest, site.keys)
                contract, asker = (
                    query.contract[:64],
                    self._manifest.askers[transaction.audit.analyst],
                )
                transaction.note_envelope(mark)
                reply = Reply(envelope=mark, statements=self._statements(query, transaction))
            except Refusal as refusal:
                transaction.audit.append("refused", contract=contract, detail=_explained(refusal))
                reply = Reply(envelope=mark, refusal=refusal.code)
        return seal(reply, site.keys, asker)

    def _statements(self, query: Query, transaction: LedgerTransaction) -> tuple[Statement, ...]:
        manifest = self._manifest
        if query.manifest and self._keep:
            self._keep(query.manifest, transaction)
        ahead = manifest.revision > query.revision
        other = Refusal(Code.LATER_MANIFEST if ahead else Code.OTHER_MANIFEST)
        if not query.contract:
            if query.revision != manifest.revision:
                raise other
            return ()
        # A mask made with a peer's old key would not cancel.
        if not query.members.items() <= manifest.marks.items():
            raise other
        approval, study = approved(query, self._site, transaction, self._study)
        self._study = study
        # Or its standing would name other members than the run has.
        expected = set(filter(study.contract.permits_of, manifest.sites))
        if query.members and not query.calls and query.members.keys() != expected:
            raise other
        part = first_part(_Sitting(study, approval, manifest, transaction, query).statements())
        # The next round may be days away, and in a simulation all other sites come first.
        study.shed()
        return tuple(part)


@dataclass
class _Sitting:
    """One query, inside one transaction."""

    study: Study
    approval: Approval
    manifest: Manifest
    transaction: LedgerTransaction
    query: Query

    def __post_init__(self) -> None:
        self._lonely = lonely_rows(self.study, self.manifest.sites)

    def statements(self) -> Iterator[Statement]:
        if self.query.calls:
            for _, calls in groupby(self.query.calls, lambda call: call.analysis):
                self.study.shed()
                yield from map(self._answer, calls)
            return
        yield from map(self._stand, self.study.trials)
        # What follows from the plan alone comes too, which saves a round.
        openings = {permit.key: permit for permit in self.study.permits if permit.opens}
        for label, trial in self.study.trials.items():
            for permit in openings.values():
                rows = permit.rows.digest()
                if rows in trial.keys() - self._lonely and trial[rows].overview.large:
                    request = permit.request().canonical()
                    asked = {"operation": permit.operation, "analysis": permit.analysis}
                    yield self._answer(Call(label=label, request=request, **asked))

    def _stand(self, label: str) -> Statement:
        blank = self._blank(label, STANDING, "")
        if self._lonely == self.study.rows.keys():
            problem = f"the steward demands {self.study.site.fewest_sites} sites"
            return self._decline(blank, Refusal(Code.TOO_FEW_SITES, problem))
        answer = standing(self.study, label, self.manifest.sites)
        key = "", answer.digest()
        return self._repeat(blank, *key) or self._record(blank, *key, answer)

    def _answer(self, call: Call) -> Statement:
        blank = self._blank(call.label, call.operation, call.fingerprint)
        try:
            admitted = admit(call, self.query, self.study, self.manifest)
            request, permit = admitted.request, admitted.permit
            if request.rows.digest() in self._lonely:
                raise Refusal(Code.TOO_FEW_SITES)
            place = {"rows": request.rows.digest(), "permit": permit.key, "step": request.step}
            key = self._resting_on(call, admitted), call.fingerprint
            if repeat := self._repeat(blank.model_copy(update=place), *key):
                return repeat
            self._account(call, admitted)
        except Refusal as refusal:
            return self._decline(blank, refusal)
        blank = blank.model_copy(update=place)
        return self._record(blank, *key, self._compute(admitted, blank))

    def _resting_on(self, call: Call, admitted: Admitted) -> str:
        """What else a stored answer depends on: the data, or for a share the keys of its masks."""
        if admitted.request.masked and admitted.roster:
            marks = [self.manifest.marks[site] for site in admitted.roster.holders(admitted.permit)]
            return fingerprint(repr(marks).encode())
        return self.study.version_of({admitted.request.rows.digest()}, call.label)

    def _account(self, call: Call, admitted: Admitted) -> None:
        """Take the permit's turn and charge for any steering, or else store nothing."""
        transaction, terms = self.transaction, self.study.contract.terms[call.analysis]
        grant = self.approval.grants[terms]
        place = admitted.permit.key, admitted.request.step, call.epoch
        turn = Turn(grant.account, terms, call.label, *place)
        if transaction.asked(turn) not in (None, call.fingerprint):
            raise Refusal(Code.NOT_PERMITTED, "this call of the permit has been made")
        if call.epoch and len(transaction.epochs(terms, grant) | {call.epoch}) > MOST_EPOCHS:
            raise Refusal(Code.USED_UP, f"an approval covers {MOST_EPOCHS} versions of the data")
        charges = list(self._charges(turn, admitted))
        for charge in charges:
            if transaction.share_taken(charge) + charge.share > _SLACK:
                raise Refusal(Code.NOT_PERMITTED, "the analysis's allowance of μ is spent")
            budget = self.study.site.privacy_budget
            if budget is not None and transaction.mu_taken(charge) > budget * _SLACK:
                raise Refusal(Code.SPENT, f"the privacy budget of {budget:g} is spent")
        for charge in charges:
            transaction.store_charge(charge)
        transaction.store_call(turn, call.fingerprint, grant)

    def _charges(self, turn: Turn, admitted: Admitted) -> Iterator[Charge]:
        request, roster, study = admitted.request, admitted.roster, self.study
        if not (isinstance(request, SteeredRequest) and roster and study.policy.guarded):
            return
        policy = roster.policy(admitted.permit) if request.masked else study.policy
        for label in adding(admitted, study) if request.masked else [turn.trial]:
            if request.rows.digest() in study.trials[label]:
                draws = noise_of(admitted, study, label).of_epoch
                draw = draws.about(request.digest(), policy.name).name
                cost = request.share, mu_of(request, policy) ** 2
                yield Charge(turn.contract, turn.analysis, label, turn.epoch, draw, *cost)

    def _compute(self, admitted: Admitted, blank: Statement) -> Wire | Refusal:
        try:
            if admitted.request.masked:
                return masked_share(admitted, self.study, self.manifest, blank.request)
            return in_the_clear(admitted, self.study, blank.trial.label)
        except Refusal as refusal:
            return refusal
        except NotEstimable as error:
            return Refusal(Code.NOT_ESTIMABLE, str(error))
        except Exception as error:
            # Its text may quote a patient's value, so it goes only to the site's own logs.
            _log.error(
                "%s: %s failed: %r", blank.trial, blank.operation, error, exc_info=_debugging()
            )
            return Refusal(Code.SITE_FAULT, repr(error))

    def _blank(self, label: str, operation: str, request: str) -> Statement:
        trial = Trial(site=self.study.site.name, label=label)
        return Statement(
            contract=self.study.digest, trial=trial, operation=operation, request=request
        )

    def _record(self, blank: Statement, data: str, key: str, answer: Wire | Refusal) -> Statement:
        if isinstance(answer, Refusal):
            statement, detail = self._refuse(blank, answer.code), _explained(answer)
        else:
            filled = blank.model_copy(update={"answer": answer.to_bytes().decode()})
            statement, detail = filled.signed_by(self.study.site.keys), ""
        state: State = "held" if self.study.site.review else "released"
        self.transaction.store(statement, data, key, state, detail)
        return statement if state == "released" else self._refuse(blank, Code.HELD)

    def _repeat(self, blank: Statement, data: str, key: str) -> Statement | None:
        """What was stored under any plan, signed for this one. It tells nothing new."""
        stored = self.transaction.stored(data, blank.trial.label, key)
        if stored is None:
            return None
        statement, state = stored
        # A fault may have been mended since.
        if statement.refusal == Code.SITE_FAULT and statement.contract != blank.contract:
            return None
        if state in _KEPT_BACK:
            return self._refuse(blank, _KEPT_BACK[state])
        self.transaction.log("sent from store", blank)
        same = blank.model_copy(update={"answer": statement.answer, "refusal": statement.refusal})
        return same.signed_by(self.study.site.keys)

    def _decline(self, blank: Statement, refusal: Refusal) -> Statement:
        """For a refusal that tells nothing of the data, and so is logged but not stored."""
        self.transaction.log("refused", blank, _explained(refusal))
        return self._refuse(blank, refusal.code)

    def _refuse(self, blank: Statement, code: Code) -> Statement:
        return blank.model_copy(update={"refusal": code}).signed_by(self.study.site.keys)


def _debugging() -> bool:
    return _log.isEnabledFor(logging.DEBUG)


def _explained(refusal: Refusal) -> str:
    return f"{refusal.code}: {refusal.detail}"[:500]
