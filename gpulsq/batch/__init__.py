"""Many problems at once: stacks, gaps per target, groups and windows."""
