"""Device back ends behind one interface."""
