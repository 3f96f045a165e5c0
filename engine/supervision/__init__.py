"""Detects, reports and bounds failures. It imports neither torch nor Ray."""
