"""What a run learns of the sites' data beside its estimates: baseline tables and checks."""
