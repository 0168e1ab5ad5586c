"""Tensor functions that work alike on torch tensors, TensorFlow tensors and NumPy arrays."""
