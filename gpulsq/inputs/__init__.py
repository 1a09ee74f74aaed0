"""From users' frames and formulas to arrays. The solvers never import this.

`columns` is the one gate, which says what a column holds. `frames` makes matrices of columns. A
formula is parsed by `terms`, evaluated by `factors` and coded by `coding`, as `formula` directs.
"""
