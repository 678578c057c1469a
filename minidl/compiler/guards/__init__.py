"""What a trace depends on besides its arguments, and whether that has changed.

While a function is traced, `observer` hears of each frame that runs, and `roles` says whether its module is followed.
If so, `bytecode` lists what its code can read, and `chains` follows that through Python's objects. `reads` collects the
`locations` on the way, with the `contents` of each object that could go anywhere. Before a replay, `check` tests that
they hold what they held. `side_effects` knows the calls that no replay can repeat.
"""
