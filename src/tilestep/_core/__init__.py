"""What the operator families share: checks, targets, plans and the one launch point."""
