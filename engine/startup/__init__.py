"""Resolves the options: the Hub, model sources, drafters, memory, and the creation of the roles."""
