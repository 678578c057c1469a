"""Errors, files, text, locks and thread counts: general utilities that know nothing of tensors."""
