"""Fast forests. Their cut points come from the data, so they never leave a site."""
