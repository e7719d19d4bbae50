"""A learner and its actors, over gRPC."""
