"""Gated DeltaNet and Mamba-2."""
