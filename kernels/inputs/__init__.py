"""Prepares each pass's tokens, positions and slot mapping on the device."""
