"""Deferred state writes: a step appends its tokens to a short ring, and the state is rewritten only now and then."""
