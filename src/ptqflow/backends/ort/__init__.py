"""ONNX Runtime's dialect of Q/DQ: the forms that its optimizer fuses as planned, and can load."""
