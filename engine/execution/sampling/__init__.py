"""Launches the sampling and logprob kernels, and fetches their results."""
