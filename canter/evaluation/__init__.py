"""Scoring a policy in an environment, or on held-out demonstrations."""
