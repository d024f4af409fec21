"""Inference without a Trainer, from checkpoints or ONNX files."""
