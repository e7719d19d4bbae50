"""The Agent contract and one file per method."""
