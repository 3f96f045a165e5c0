"""Noticing, explaining and bounding failures. Free of torch and Ray."""
