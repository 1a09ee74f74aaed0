"""The factorizations, refinement, and the rule that chooses among them."""
