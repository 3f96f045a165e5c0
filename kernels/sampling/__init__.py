"""Sampling, draft acceptance, logits processors and logprobs."""
