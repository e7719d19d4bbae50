"""What agents share besides their networks."""
