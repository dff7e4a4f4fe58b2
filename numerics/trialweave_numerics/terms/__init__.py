"""Sparse regression on a public library of terms, for the learners, the diagnostics and fusion."""
