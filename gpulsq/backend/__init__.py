"""Only what differs between devices."""
