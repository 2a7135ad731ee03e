"""Reading bytes by offset, and writing files whole."""
