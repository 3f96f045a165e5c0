"""The process behind `LLM` and `outrider capture` on several ranks. `engine/offline/remote.py` starts it."""
