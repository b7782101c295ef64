"""Values published in "SCS-JPGD". Each pair is (clean accuracy, accuracy under attack)."""

LEARNING_RATE, EPSILON, ALPHA, SPGD_STEPS = 0.003, 0.009, 0.001, 20
"""`EPSILON` bounds the perturbation and `ALPHA` is the attack's step size, on the [0, 1] scale."""

BASELINE_ACCURACY = {
    1730: (0.7934, 0.0443),
    1750: (0.7007, 0.0806),
    1772: (0.7747, 0.3980),
    1797: (0.9139, 0.0184),
}
JOINT_ACCURACY = {
    1730: (0.9034, 0.6672),
    1750: (0.9342, 0.6036),
    1772: (0.9424, 0.7401),
    1797: (0.9980, 0.6947),
}

ACCURACY_BY_ATTACK = {
    "CNN": {"Clean": 0.9794, "FGSM": 0.4524, "BIM": 0.4346, "PGD": 0.4115, "C&W": 0.4387},
    "LeNet": {"Clean": 0.9596, "FGSM": 0.5798, "BIM": 0.5809, "PGD": 0.5891, "C&W": 0.5836},
    "AlexNet": {"Clean": 0.9301, "FGSM": 0.5227, "BIM": 0.5672, "PGD": 0.5342, "C&W": 0.5406},
    "ResNet-18": {"Clean": 0.9645, "FGSM": 0.6008, "BIM": 0.6114, "PGD": 0.6078, "C&W": 0.5998},
}
"""The lower part of Table 2."""

ACCURACY_BY_HYPERPARAMETERS = {
    (0.001, 0.01, 0.001): (0.9201, 0.5922),
    (0.001, 0.01, 0.005): (0.9939, 0.5697),
    (0.001, 0.05, 0.001): (0.9857, 0.0779),
    (0.001, 0.05, 0.005): (0.9590, 0.0),
    (0.005, 0.01, 0.001): (0.8320, 0.5143),
    (0.005, 0.01, 0.005): (0.9898, 0.6434),
    (0.005, 0.05, 0.001): (0.9898, 0.1352),
    (0.005, 0.05, 0.005): (0.8320, 0.0),
    (0.003, 0.01, 0.001): (0.9959, 0.6660),
    (0.003, 0.009, 0.001): (0.9980, 0.6947),
}
"""Table 3, by (learning rate, epsilon, alpha)."""

ACCURACY_BY_NETWORK = {
    "CNN": (0.9980, 0.6947),
    "LeNet": (0.9596, 0.6020),
    "AlexNet": (0.9301, 0.5676),
    "ResNet-18": (0.9645, 0.6436),
}
"""Table 4."""
