"""What each precision costs in time, noise and size, and the solver that weighs those costs."""
