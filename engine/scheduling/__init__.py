"""Admission, KV blocks and step plans: integer bookkeeping, with no tensors."""
