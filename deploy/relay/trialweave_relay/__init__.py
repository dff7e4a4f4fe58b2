"""A Flower App that carries sealed bytes. It holds no key or policy, and needs only Flower."""

RECORD = "trialweave"
