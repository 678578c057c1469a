"""What a traced function is given in place of the arguments that are not tensors, so that one trace serves any values.

Floats and NumPy arrays become inputs of the graph, in `host_values`. Integers stay on the host, as `symbols`.
"""
