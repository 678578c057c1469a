"""The primitives behind indexing, sorting and running totals that are no part of a nest."""
