"""A deployed federation: its folder, its link, and runs on its sites."""
