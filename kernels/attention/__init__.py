"""Paged attention for GQA and MLA, RoPE, and DeepSeek sparse attention."""
