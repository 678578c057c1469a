"""What a trace depends on besides its arguments, and whether that has changed.

While a function is traced, `observer` hears of each frame that runs. If `roles` says that its module is followed,
`bytecode` lists what its code can read, and `reads` follows that through Python's objects to `locations`. Before each
replay, `check` tests that those hold what they held. `side_effects` knows the calls that no replay can repeat.
"""
