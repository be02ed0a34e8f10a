"""Reads what the commands are given: arrays, pictures, CSV files and labels."""
