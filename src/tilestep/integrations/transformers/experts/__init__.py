"""Routed experts: which ones we can serve, and how they are held, run, spread over ranks and saved."""
