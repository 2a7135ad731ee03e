"""What each command shows: its JSON fields, and the tables that people read."""
