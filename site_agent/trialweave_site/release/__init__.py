"""The release rules, the ledger, and the gate, which is the only way out of a site."""
