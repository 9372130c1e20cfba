"""The ptq stage: quantize what is still float."""
