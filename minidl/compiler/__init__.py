"""`md.compile`: trace a function once, improve its graph, plan its memory, and replay it."""
