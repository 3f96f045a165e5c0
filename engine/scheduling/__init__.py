"""The scheduler and the DP coordinator: integer bookkeeping, with no tensors."""
