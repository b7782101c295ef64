"""Reproductions of the five papers that Fogward builds on."""

PAPERS = {
    "fair": "experiments.reproduce.fair",
    "rotating": "experiments.reproduce.rotating.experiment",
    "jpgd": "experiments.reproduce.jpgd.experiment",
    "physical": "experiments.reproduce.physical.experiment",
    "ova": "experiments.reproduce.ova.experiment",
}
"""For each paper, the module that defines `reproduce_paper`. It is imported only when it runs."""
