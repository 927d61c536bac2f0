"""The whole MoE block: the router, the routed experts and the shared expert."""
