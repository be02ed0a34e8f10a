"""From graph nodes to steps: which kernel runs, on which views of which memory."""
