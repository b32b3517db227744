"""Selection as pure functions over an immutable snapshot."""
