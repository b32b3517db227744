"""The tilepick command."""
