"""Lexing, parsing and formatting: spec text to a syntax tree."""
