"""Adversarial attacks on fault classifiers, and adversarial training.

The black-box attacks require only NumPy. The gradient attacks and all training require torch.
"""
