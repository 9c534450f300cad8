"""Checkpoints that are more than one text model in floating point: quantized, multimodal and adapters."""
