"""`outrider soak URL`: checks a running server from outside, as a client and a scraper."""
