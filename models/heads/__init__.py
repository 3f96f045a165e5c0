"""Draft heads: small networks that guess further tokens from the target's own states."""
