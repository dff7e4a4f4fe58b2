"""The agent beside the data: the only code that sees patient rows."""
