"""The results for people to read: a summary for the terminal, and the report."""
