"""Converts a user's ONNX model into a bundle pipeline."""
