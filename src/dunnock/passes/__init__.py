"""Internal. Rewrites of a graph that know no device."""
