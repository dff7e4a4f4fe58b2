"""Reading a site's files, mapping them to the plan's variables, and checking them."""
