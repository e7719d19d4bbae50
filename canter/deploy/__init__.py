"""Loading and exporting a trained policy."""
