"""Tables as people save them, for sites and the coordinator alike."""
