"""The part of `record` that runs inside the program.

That interpreter may be as old as Python 3.9, and has no tensorctl. So this package is loaded by its
path, and imports only itself, the standard library and the framework.
"""
