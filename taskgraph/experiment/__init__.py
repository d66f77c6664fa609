"""Execution of variants × folds × seeds × members as jobs, locally or on a cluster.

Start at `experiment.Experiment`, which plans the jobs, and `job.run_job`, which trains and tests one job.
"""
