"""Missing values within one trial: filling them in, and multiple imputation."""
