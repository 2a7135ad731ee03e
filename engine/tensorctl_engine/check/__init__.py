"""Searching installed frameworks for tensor bugs: the cases, the adapters and their workers."""
