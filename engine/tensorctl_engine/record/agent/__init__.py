"""What runs inside a supervised program: hooks on its framework, and a listener to their events.

That interpreter may be as old as Python 3.9, and has no tensorctl. So this package is loaded by its
path, and imports only itself, the standard library and the framework.
"""
