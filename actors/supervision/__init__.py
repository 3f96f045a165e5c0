"""Creates, watches and replaces an engine's actors."""
