"""KV transfer for disaggregated serving: moves a prompt's KV cache from a prefill engine to a decode engine."""
