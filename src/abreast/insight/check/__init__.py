"""`abreast check`: does a script give the same result at any number of processes?

Two float32 runs that round differently drift apart within a few steps, until a mistake cannot be
told from the drift. So they are not left to drift: each run compares its gradient with the
reference run's, and then steps with the reference's. Every step starts from the same weights.
"""
