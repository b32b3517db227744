"""C++ that selects and launches a device's winners, with no Python and no service."""
