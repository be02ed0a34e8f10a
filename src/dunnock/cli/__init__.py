"""The `dunnock` command. It reads options, calls the API and prints."""
