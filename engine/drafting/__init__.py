"""The draft role and its drafters."""
