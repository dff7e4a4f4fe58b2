"""Both arms' outcome models by cross-validated stacking."""
