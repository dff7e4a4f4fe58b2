"""What a site can notice in its own rows: slips of harmonisation, and signs of damage."""
