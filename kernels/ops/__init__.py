"""One module an operation. Each defines a Problem subclass, and is found by its file."""
