"""A model's config as its layers, and those as the problems that an engine asks for."""
