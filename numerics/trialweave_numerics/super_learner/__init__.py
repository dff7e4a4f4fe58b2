"""Both arms' outcome models by cross-validated stacking, and their small portable copy."""
