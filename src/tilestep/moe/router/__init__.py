"""The router chooses each token's experts."""
