"""PyTorch behind the backend protocols."""
