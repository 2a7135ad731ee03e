"""Following a program as it runs, unchanged: for `record`, `watch` and `audit`.

`supervisor.py` starts the program. `agent/` runs inside it, where hooks on the framework send
events to one listener. Listeners leave files in a folder, which the other modules here read.
"""
