"""Attempts to break the gate's promises, on synthetic sites. The tests run short versions."""
