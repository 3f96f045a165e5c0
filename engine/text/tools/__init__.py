"""The tool parsers. Their table is in `engine/config/tool_parsers.py`."""
