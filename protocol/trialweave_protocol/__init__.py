"""What the coordinator and the sites agree on. No I/O, Flower or pandas."""
