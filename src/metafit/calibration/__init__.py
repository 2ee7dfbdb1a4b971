"""Choosing each layer's precision by what it does to the result: 8 bits, FP16 or FP32."""
