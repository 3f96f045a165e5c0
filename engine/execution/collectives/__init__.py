"""Connects a rank to the other ranks, for one epoch."""
