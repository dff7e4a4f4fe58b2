"""Transport from the trials together: what follows from signed answers, for both sides."""
