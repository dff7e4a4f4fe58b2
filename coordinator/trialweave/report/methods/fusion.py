"""The wording of trials combined with observational data."""

from trialweave.report.account import Account


class FusionAccount(Account):
    pass
