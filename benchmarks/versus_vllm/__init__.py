"""Outrider and vLLM side by side: the same weights, the same requests and one client."""
