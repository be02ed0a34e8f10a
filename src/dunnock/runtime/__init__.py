"""Internal. Partitioning, memory planning and sessions."""
