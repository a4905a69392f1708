"""Devices, distributed execution, precision and console output."""
