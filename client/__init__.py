"""What callers import: the HTTP client and the in-process dispatcher."""
