"""Meta-analysis of regression models."""
