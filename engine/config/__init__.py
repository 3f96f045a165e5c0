"""The options as plain data, and their validation. It imports nothing else from the engine."""
