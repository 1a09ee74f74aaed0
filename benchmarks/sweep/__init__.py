"""A seeded random sweep of every feature, to find where gpulsq is worst."""
