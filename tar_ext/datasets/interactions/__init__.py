"""Readers and splits of user-item interactions."""
