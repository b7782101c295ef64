"""Reproduces "Machine Learning Framework for Fault Detection and Diagnosis in Rotating Machinery".

`experiment.list_deviations` lists each difference from the paper.
"""
