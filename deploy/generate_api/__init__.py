"""vLLM's tokens-in, tokens-out API: render a request, generate from its tokens, and derender the reply."""
