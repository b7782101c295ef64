"""Reproduces "One-Variable Attack on the Industrial Fault Classification System and Its Defense".

`experiment.DEVIATIONS` lists each difference from the paper.
"""
