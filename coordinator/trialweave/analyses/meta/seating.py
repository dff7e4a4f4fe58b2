"""The name under which 0.1.0's results list their small trials."""

POOL = "(pool)"
