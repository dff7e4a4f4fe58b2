"""Trials with observational data: models at the observational site, and ways to borrow them."""
