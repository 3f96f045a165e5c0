"""Keeps an application running on Ray: starts, updates, and failures of Ray and Serve themselves."""
