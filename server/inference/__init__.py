"""The embedded inference server: vLLM's HTTP contract on stock transformers models."""
