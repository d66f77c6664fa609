"""One module for each command, with a function of the same name. Heavy imports go inside the function.

Typer shows the function's docstring as the command's help, and derives the flags from the names of its parameters.
"""
