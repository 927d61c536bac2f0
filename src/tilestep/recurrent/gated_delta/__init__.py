"""The gated delta rule, with the conv before it and the gated norm after it."""
