"""Setting a run up, its loop, collecting, batches and ranks."""
