"""The quantizer: from a float model and samples to a plan, and from the plan to a checked model.

Read main.py first. In the order in which a graph meets them, the subpackages are:

    costs       what each precision of each node costs in time and error, and the solver
    selection   the frontier of the solver's solutions, and the choice of one
    assignment  from a solution to a precision for every node
    fitting     scales, zero points, and weights rounded to nearest
    refinement  better weights and biases, fitted to the float model's outputs

`profiling` measures the time tables that `costs` reads.
"""
