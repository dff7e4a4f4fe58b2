"""Advancing a plan's analyses in lockstep, and keeping what was asked and answered."""
