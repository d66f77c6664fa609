"""The language server. It works on tokens, since a spec that is being edited seldom parses."""
