"""Export a saved model as one graph, for ONNX and torch.export."""
