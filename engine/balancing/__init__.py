"""EPLB: where each expert lies, and how that follows the load."""
