"""The pages for people: rendered here, read-only, and with nothing from another host."""
