"""GEMMs: 16-bit, FP8, batch-invariant, and for CPUs."""
