"""Runs neural networks on the device."""
