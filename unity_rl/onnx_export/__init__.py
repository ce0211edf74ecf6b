"""ONNX files for Unity: writing them, and playing them."""
