"""Choose one solution from the Pareto frontier of time and error, by measuring a few of them.

Read select.py first. trials.py builds and measures each plan, and compare.py ranks two plans.
"""
