"""Dramatiq, on its Redis broker. Its namespace is the broker's, `dramatiq` by default."""
