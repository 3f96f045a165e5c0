"""The routes that work with token ids: tokenize, render, generate, derender and scoring."""
