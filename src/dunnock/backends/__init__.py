"""What runs a graph: the back-end protocol, the memory planner, and a package or module for each device."""
