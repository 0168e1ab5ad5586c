"""Write the infer-mode ops and models as one ONNX graph, which runs without fe."""
