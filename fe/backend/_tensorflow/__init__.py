"""TensorFlow and Keras 3 behind the backend protocols."""
