"""The adapter for vLLM Ascend, to which the vLLM plugin hands over on an NPU. It has never run on one."""
