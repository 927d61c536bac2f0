"""The four ways in which ranks exchange tokens, and the steps that they share."""
