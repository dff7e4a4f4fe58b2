"""What a steward reads. The commands print these blocks, and the console shows the same ones."""
