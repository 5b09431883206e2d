"""Stores the settings, results and failures of each job, and logs them to experiment trackers.

A job is one execution of a command with one combination of settings.
"""
