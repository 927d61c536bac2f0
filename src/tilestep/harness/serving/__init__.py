"""`serve-bench`: a real vLLM server, stock and with the plugin, under the same loads."""
