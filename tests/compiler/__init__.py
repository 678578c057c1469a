def traces_of(compiled):
    """How often a compiled function or layer has been traced."""
    return getattr(compiled, "_compiled_call", compiled)._traces
