"""The verifier role: stop rules, detokenization and grammars."""
