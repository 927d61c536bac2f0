"""The router, which chooses each token's experts."""
