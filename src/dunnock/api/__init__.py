"""`load`, `Model`, saving, exporting and the graph builder: what the top-level package gives its users."""
