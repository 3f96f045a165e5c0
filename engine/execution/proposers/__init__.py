"""Runs each kind of draft head on the target's rank."""
