"""Readers of events, for people."""
