"""Doubly robust pseudo-outcomes: one number each, though the outcome is censored or missing.

Given the covariates and the arm, its mean is the outcome's if either the model of who is lost or
the model of the outcome holds.
"""
