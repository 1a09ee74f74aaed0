"""What users can have of a factorization besides x."""
