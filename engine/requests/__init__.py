"""A request, checked once where it enters."""
