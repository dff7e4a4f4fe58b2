"""Arrays in, models out. Nothing here knows of sites."""
