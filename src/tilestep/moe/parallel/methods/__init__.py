"""Ranks exchange tokens in one of four ways, which share some steps."""
