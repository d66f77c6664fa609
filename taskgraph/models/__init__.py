"""Compile a plan into nets, and run them as one torch module with a leading replica axis on every weight."""
