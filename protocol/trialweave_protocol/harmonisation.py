"""How a site maps one of its columns to a plan's variable, as far as it tells others."""

from trialweave_protocol.wire import Wire


class Harmonisation(Wire):
    """It holds no text of the site's: neither a column's name nor a code."""

    renamed: bool = False
    derived: bool = False  # from other columns too, as the days between two dates are
    recoded: int = 0  # how many of the site's codes are replaced
    missing_codes: int = 0  # how many are read as missing
    multiply: float = 1.0
    unit: str | None = None  # the plan's, which the site confirms
