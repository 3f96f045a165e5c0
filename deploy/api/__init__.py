"""HTTP. `routes.py` has the table of routes, and each API has a folder."""
