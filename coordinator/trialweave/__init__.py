"""Federated analysis of clinical trials."""
