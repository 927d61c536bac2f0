"""A whole MoE block is the router, the routed experts and the shared expert."""
