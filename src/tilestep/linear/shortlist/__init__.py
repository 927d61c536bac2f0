"""A cheap head for drafts: 4-bit logits, of which those that could be the largest are computed again exactly."""
