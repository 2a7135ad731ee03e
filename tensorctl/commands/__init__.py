"""One module for each command. Each defines `app`, and imports NumPy only when it runs."""
