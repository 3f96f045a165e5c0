"""From a family's config.json to a `ModelSpec`. `registry.py` has the table of families."""
