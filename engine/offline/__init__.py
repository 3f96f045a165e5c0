"""What `LLM` takes and returns, and the two hosts of its engine."""
