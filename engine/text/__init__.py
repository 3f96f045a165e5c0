"""Tokenization, chat templates, and the reasoning and tool parsers."""
