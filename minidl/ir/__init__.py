"""The values that describe a computation: dtypes, specs, scalar expressions, operations and graphs."""
