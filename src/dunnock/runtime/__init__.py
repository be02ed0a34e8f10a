"""Internal. Partitioning, checking sizes, and sessions."""
