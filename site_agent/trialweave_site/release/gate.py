"""The gate: every request comes in through it, and nothing leaves by any other way."""

import logging
from dataclasses import replace
from typing import Any

from trialweave_numerics.regression import NotEstimable
from trialweave_protocol.bases import Basis
from trialweave_protocol.envelopes import fingerprint, first_part, read_repeated, seal, unseal
from trialweave_protocol.errors import Code, InputError, Refusal
from trialweave_protocol.keys import Manifest
from trialweave_protocol.masks import mask
from trialweave_protocol.messages import Call, Query, Reply, Statement, Trial
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations import requests
from trialweave_protocol.operations.base import MaskedRequest, RelayRequest, Request, Share
from trialweave_protocol.operations.characterise import Characterise
from trialweave_protocol.operations.learn import FitPooled
from trialweave_protocol.operations.standing import STANDING
from trialweave_protocol.wire import Wire
from trialweave_site.operations import computation
from trialweave_site.operations.context import Context
from trialweave_site.release.approval import prepare, require_approval, require_company
from trialweave_site.release.bases import knots, require_safe_basis
from trialweave_site.release.cells import require_cells
from trialweave_site.release.coarsening import coarse_model
from trialweave_site.release.ledger import Book, State
from trialweave_site.release.policy import SMALLEST_WIDE_ROSTER
from trialweave_site.release.routes import (
    anchoring,
    contributors,
    require_roster,
    require_same_routes,
    routes,
)
from trialweave_site.release.standing import standing
from trialweave_site.release.study import Study
from trialweave_site.release.whole_site import within_site
from trialweave_site.site import Site

_log = logging.getLogger("trialweave.site")

# These refusals tell something of the data, so they are stored and counted like answers.
_ABOUT_THE_DATA = {
    Code.TOO_SMALL,
    Code.ONE_ARM,
    Code.NOT_COLLECTED,
    Code.NOT_A_TRIAL,
    Code.NOBODY,
    Code.NOT_ESTIMABLE,
    Code.NO_OVERLAP,
}
_KEPT_BACK = {"held": Code.HELD, "declined": Code.DECLINED}


class Gate:
    def __init__(self, site: Site, manifest: Manifest, study: Study | None = None) -> None:
        """`study` saves reading the data again for a plan that has just been approved."""
        self._site, self._manifest, self._study = site, manifest, study
        with site.ledger.transaction() as book:
            book.verify()

    def handle(self, envelope: bytes) -> bytes:
        """The sealed reply. If it cannot be recorded first, this raises and nothing is sent."""
        site, coordinator, mark = self._site, self._manifest.coordinator, fingerprint(envelope)
        with site.ledger.transaction() as book:
            contract = ""
            try:
                query = unseal(Query, envelope, coordinator, site.keys)
                contract = query.contract[:64]
                book.note_envelope(mark)
                # A mask made with a peer's old key would spoil a sum without anyone noticing.
                if not query.members.items() <= self._manifest.marks.items():
                    raise Refusal(Code.OTHER_MANIFEST)
                study = self._approved_study(query.contract, book)
                answers = (self._answer(call, study, book) for call in query.calls)
                statements = first_part(answers) or [
                    self._stand(label, study, book) for label in study.trials
                ]
                reply = Reply(envelope=mark, statements=tuple(statements))
            except Refusal as refusal:
                book.audit.append("refused", contract=contract, detail=_explained(refusal))
                reply = Reply(envelope=mark, refusal=refusal.code)
        return seal(reply, site.keys, coordinator)

    def _approved_study(self, contract: str, book: Book) -> Study:
        require_approval(book, contract)
        if self._study is None or self._study.digest != contract:
            try:
                self._study = prepare(self._site, book.contract(contract), book)
            except InputError as error:
                raise Refusal(Code.NOT_APPROVED, str(error)) from None
        self._study.shares_site = book.shares_site(contract)
        return self._study

    def _stand(self, label: str, study: Study, book: Book) -> Statement:
        trial = Trial(site=self._site.name, label=label)
        blank = Statement(contract=study.digest, trial=trial, operation=STANDING, request="")
        try:
            require_company(study, self._manifest.sites)
        except Refusal as refusal:
            return self._decline(blank, refusal, book)
        return self._repeat(blank, book) or self._record(blank, standing(study, label, book), book)

    def _answer(self, call: Call, study: Study, book: Book) -> Statement:
        trial = Trial(site=self._site.name, label=call.label)
        blank = Statement(
            contract=study.digest,
            trial=trial,
            operation=call.operation,
            request=call.fingerprint,
        )
        if repeat := self._repeat(blank, book):
            return repeat
        try:
            request = self._admit(call, study, book)
            blank = blank.model_copy(update={"rows": request.rows.digest()})
            wanted = routes(request, trial, study)
            require_same_routes(wanted, call.label, book)
            study.withheld.clear()
            answer = self._compute(request, blank, study)
        except Refusal as refusal:
            if refusal.code in _ABOUT_THE_DATA:
                return self._record(blank, refusal, book)
            return self._decline(blank, refusal, book)
        for part in dict.fromkeys(study.withheld):
            book.log("refused in part", blank, part)
        for statistic, route in wanted.items():
            book.store_route(call.label, statistic, route)
        if anchoring(request, trial) and not study.anchor_holds_back:
            book.note_anchor(study.digest, call.label)
        return self._record(blank, answer, book)

    def _admit(self, call: Call, study: Study, book: Book) -> Request[Any]:
        if call.operation not in requests() or call.label not in study.trials:
            raise Refusal(Code.NOT_PERMITTED, "an unknown operation or trial")
        request = read_repeated(requests()[call.operation], call.request)
        allowed = study.contract.calls_allowed(request, self._site.name)
        if not allowed:
            raise Refusal(Code.NOT_PERMITTED, "no permit covers this operation on these rows")
        require_company(study, self._manifest.sites, request.rows)
        made = book.calls_made(study.digest, call.label, call.operation, request.rows.digest())
        if made >= allowed:
            raise Refusal(Code.NOT_PERMITTED, f"the permits' {allowed} calls have been made")
        return request

    def _compute(self, request: Request[Any], blank: Statement, study: Study) -> Wire:
        try:
            if isinstance(request, MaskedRequest):
                return self._masked(request, blank, study)
            return self._clear(request, blank, study)
        except Refusal:
            raise
        except NotEstimable as error:
            raise Refusal(Code.NOT_ESTIMABLE, str(error)) from None
        except Exception as error:
            # Its text may quote a patient's value, so it goes only to the site's own logs.
            _log.error("%s: %s failed: %r", blank.trial, request.operation, error)
            raise Refusal(Code.SITE_FAULT, repr(error)) from error

    def _clear(self, request: Request[Any], blank: Statement, study: Study) -> Wire:
        label = blank.trial.label
        people = study.checked_cohort if isinstance(request, Characterise) else study.clear_cohort
        context = study.context(label, blank.rows, people(label, blank.rows))
        if isinstance(request, RelayRequest):
            context = replace(context, received=self._received(request, study))
        require_cells(context.cohort, study.policy, outcome=request.reads_outcome)
        described = context
        if isinstance(request, FitPooled):
            context = within_site(context, study, label, blank.rows)
            described = context if request.indicator else context.site
        return _checked(computation(request.operation)(request, context), request, described)

    def _masked(self, request: MaskedRequest, blank: Statement, study: Study) -> Share:
        trial, site = blank.trial, self._site
        withheld = require_roster(request, trial, study, self._manifest)
        if is_anchor := anchoring(request, trial):
            cohort = study.anchor_cohort(trial.label, blank.rows)
            require_cells(cohort, study.policy)
        else:
            cohort = study.member_cohort(trial.label, blank.rows)
        context = replace(
            study.context(trial.label, blank.rows, cohort), anchor=withheld, anchoring=is_anchor
        )
        values, columns = computation(request.operation)(request, context)
        if is_anchor and len(contributors(request, study)) < SMALLEST_WIDE_ROSTER:
            narrow = columns <= study.policy.most_columns(len(cohort))
            study.policy.require(narrow, "wide statistics need a sum over three or more trials")
        once = f"{study.digest} {blank.request}"
        return Share(masked=mask(values, trial, request.roster, site.keys, self._manifest, once))

    def _received(self, request: RelayRequest[Any], study: Study) -> list[Wire]:
        """Other trials' answers, if they signed them and this site is among their recipients."""
        senders = {
            (permit.rows.digest(), permit.sites)
            for permit in study.contract.permits
            if permit.operation == request.relays.operation
            and permit.rows.covariates == request.rows.covariates
            and permit.recipients.includes(self._site.name)
        }
        for model in request.models:
            model.verify(self._manifest)
            if (model.contract, model.operation) != (study.digest, request.relays.operation) or (
                not any(model.rows == rows and s.includes(model.trial.site) for rows, s in senders)
            ):
                raise Refusal(Code.NOT_PERMITTED, "a relayed model was not released to this site")
        return [read_repeated(request.relays.answer, model.answer) for model in request.models]

    def _record(self, blank: Statement, answer: Wire | Refusal, book: Book) -> Statement:
        update: dict[str, Any]
        if isinstance(answer, Refusal):
            update, detail = {"refusal": answer.code}, _explained(answer)
        else:
            update, detail = {"answer": answer.to_bytes().decode()}, ""
        statement = blank.model_copy(update=update).signed_by(self._site.keys)
        state: State = "held" if self._site.review else "released"
        book.store(statement, state, detail)
        return statement if state == "released" else self._refuse(blank, Code.HELD)

    def _repeat(self, blank: Statement, book: Book) -> Statement | None:
        stored = book.stored(blank.contract, blank.trial.label, blank.request)
        if stored is None:
            return None
        statement, state = stored
        if state in _KEPT_BACK:
            return self._refuse(blank, _KEPT_BACK[state])
        book.log("sent from store", statement)
        return statement

    def _decline(self, blank: Statement, refusal: Refusal, book: Book) -> Statement:
        """For a refusal that tells nothing of the data, and so is logged but not stored."""
        book.log("refused", blank, _explained(refusal))
        return self._refuse(blank, refusal.code)

    def _refuse(self, blank: Statement, code: Code) -> Statement:
        return blank.model_copy(update={"refusal": code}).signed_by(self._site.keys)


def _checked(answer: Wire, request: Request[Any], context: Context) -> Wire:
    """The rules for models hold whichever operation made them."""
    public = {knot for basis in request.public_bases() for knot in knots(basis)}
    update = {}
    for name, value in answer:
        basis = value.basis if isinstance(value, PortableModel) else value
        if isinstance(basis, Basis):
            require_safe_basis(basis, context.cohort, context.policy, public)
        if isinstance(value, PortableModel):
            random = context.random(f"blur {request.operation} {name}")
            update[name] = coarse_model(value, context.policy, random)
    return answer.model_copy(update=update)


def _explained(refusal: Refusal) -> str:
    return f"{refusal.code}: {refusal.detail}"[:500]
