"""Changes valid calls of every op in many ways, and makes them below the Python functions' own checks.

`valid_calls` has the calls, `mutations` changes them, `native_calls` makes them and `verdicts` judges them.
Nothing here names an op's arguments: they come from its declaration.
"""
