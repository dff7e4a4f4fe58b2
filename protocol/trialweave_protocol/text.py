"""Users' text on its way to a terminal."""

import re

_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Control characters spelt out, so that a label cannot move the cursor or rewrite a line."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
