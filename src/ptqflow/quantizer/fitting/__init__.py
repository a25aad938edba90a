"""From a precision assignment to scales, zero points and rounded weights."""
