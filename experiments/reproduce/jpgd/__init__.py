"""Reproduces "SCS-JPGD: Single-Channel-Signal Joint Projected Gradient Descent".

`experiment.list_deviations` lists each difference from the paper.
"""
