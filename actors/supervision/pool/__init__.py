"""A model replica's actors, and what they are placed and sized by."""
