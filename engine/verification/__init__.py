"""Committing tokens: stop rules, text and counts."""
