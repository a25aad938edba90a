"""Choose one solution from the frontier, by building plans and measuring them.

Read select.py first. It asks trials.py for each plan, and compare.py which of two is better.
"""
