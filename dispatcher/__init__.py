"""Selection as pure functions over an immutable snapshot, and the predictor."""
