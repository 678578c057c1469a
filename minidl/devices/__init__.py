"""The devices. `md.device` imports each one when it is first asked for."""
