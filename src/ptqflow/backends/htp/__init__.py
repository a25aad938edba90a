"""The spellings that Qualcomm's HTP has integer kernels for."""
