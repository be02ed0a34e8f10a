"""Internal. A plan written out for a C program."""
