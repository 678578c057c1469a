"""The convolutions that the vendors' libraries run slowly."""
