"""Reads and checks checkpoints."""
