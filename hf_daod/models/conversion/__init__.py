"""Detectors in other formats: the papers' checkpoints, and ONNX."""
