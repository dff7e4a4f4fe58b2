"""A meta-analysis from trials' rows and masked totals. Sites run it to check each request."""
