"""Traits and instance spaces that several operations share."""
