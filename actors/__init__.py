"""Ray actors around the engine's roles, and the channels between them. Private."""
