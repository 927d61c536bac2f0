"""Taking over a whole MoE block from vLLM's runner: its router, and its shared and routed experts."""
