"""Errors, files, text, locks and thread counts: what any program needs, and knows no tensor."""
