"""Meeting a memory limit, at the least cost in estimated time.

1. `tasks` restates a schedule as tasks that read and write numbered buffers. A plan is then a list of tasks, in which
   one may stand several times. Each read gets the latest result, so every such list computes the same.
2. `timeline` works out what a plan holds at each moment.
3. `moves` lists the ways to lower its peak, by the memory that each saves for its time.
4. `search` makes the best moves until the plan fits.
"""

from minidl.compiler.limit.search import fitted, too_little_memory

__all__ = ["fitted", "too_little_memory"]
