"""Sizes and colours. Lengths are in pixels, at 96 to the inch."""

WIDE, NARROW = 720, 340  # a page's column, and a phone's
SIZE, SMALL, LEADING = 12, 11, 15
TICK = 4
DPI = 96
POINT = 72 / DPI  # points to the pixel, as matplotlib sizes text, lines and markers in points

# Blue and orange stay apart under every common colour blindness, and neither is ever the only cue.
INK, QUIET, RULE, TINT, WHITE = "#1b1f24", "#565e68", "#c9ced4", "#f3f5f7", "#ffffff"
BLUE, PALE_BLUE, ORANGE, PALE_ORANGE = "#0b5c9c", "#cfe0ee", "#b35400", "#f6dcc2"

# The first three have the same widths. The last comes with matplotlib, so is always there.
FONTS = ("Arial", "Liberation Sans", "Helvetica", "DejaVu Sans")
