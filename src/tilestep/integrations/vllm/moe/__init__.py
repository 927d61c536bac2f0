"""The `moe` part: a layer's routed experts and, where we can read them, its router and its shared expert."""
