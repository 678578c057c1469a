"""Ops whose addresses or order depend on their data, so that no nest can hold them. Each has a kernel of its own."""
