"""The experts for a few tokens on a GPU: two launches, with no grouping and no quantising."""
