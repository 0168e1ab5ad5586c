"""Tables as a TorchEstimator reads them: chosen columns, checked and converted, from memory or streamed."""
