"""One folder an operation, found by its name; see built_in.py."""
