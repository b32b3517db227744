"""Composable Kernel's precompiled instances, through a shim over its instance factory."""
