"""Conversations, fitted to what a chat template takes."""
