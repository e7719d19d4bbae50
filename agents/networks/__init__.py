"""Networks that agents share."""
