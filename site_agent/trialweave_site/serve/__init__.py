"""Ways for requests to reach an agent."""
