"""Saves the target's hidden states for committed tokens, beside serving."""
