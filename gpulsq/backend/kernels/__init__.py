"""Compiled kernels. Importing a driver here imports Numba, so only large jobs do."""
