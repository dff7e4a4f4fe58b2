"""Learners of conditional average treatment effects in one table of rows."""
