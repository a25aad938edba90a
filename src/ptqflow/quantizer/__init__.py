"""The quantizer: from a float model and samples to a plan, and from the plan to a checked model.

A plan holds every precision, scale and integer weight. Read main.py first. The subpackages run in
this order:

    costs       what each precision of each node costs in time and error, and the solver
    selection   the choice of one of the solver's solutions, by building and measuring a few
    assignment  from a solution to a precision for every node
    fitting     scales, zero points, and weights rounded to nearest
    refinement  better weights and biases, fitted to the float model's outputs

`profiling` measures a CPU's time table: the kernel speeds from which `costs` predicts times.
"""
