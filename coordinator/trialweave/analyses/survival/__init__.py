"""Survival curves by arm, beside any analysis of a time to an event."""
