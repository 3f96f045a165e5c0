"""The scheduler's side of the KV cache: its blocks, the prefix cache, and the events that describe it."""
