"""The base of the schemas, and their error messages."""
