"""Reproduces "Exposing Vulnerabilities: Physical Adversarial Attacks on AI-Based Fault Diagnosis
Models in Industrial Air-Cooling Systems".

`experiment.list_deviations` lists each difference from the paper.
"""
