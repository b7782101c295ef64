"""Values published in "Exposing Vulnerabilities", for its ventilator. Scores are in per cent."""

SELECTED_BACKBONE, SELECTED_HEAD = "ResNet50-1D", "Random forest"
"""The backbone and the head that the paper selects."""

BACKBONE_SCORES = {
    "ResNet50-1D": {"accuracy": 97.8, "f1": 97.6, "mcii": 67.3},
    "CNN-1D": {"accuracy": 97.3, "f1": 96.4, "mcii": 67.8},
    "BiLSTM": {"accuracy": 97.8, "f1": 97.1, "mcii": 70.0},
    "2BiLSTM+Attention": {"accuracy": 97.6, "f1": 97.1, "mcii": 71.7},
}
"""Table 2."""

HEAD_SCORES = {
    "Logistic regression": {"accuracy": 91.78, "f1": 87.72, "mcii": 4.88},
    "SVM": {"accuracy": 94.81, "f1": 92.31, "mcii": 2.30},
    "Random forest": {"accuracy": 96.53, "f1": 96.37, "mcii": 0.14},
    "LightGBM": {"accuracy": 96.30, "f1": 95.21, "mcii": 0.90},
    "XGBoost": {"accuracy": 95.25, "f1": 93.46, "mcii": 1.37},
}
"""Table 3."""

HEAD_COSTS = {
    "Logistic regression": (143.18, 25.2, 3_174_606, 0.008),
    "SVM": (4435.05, 518_810.0, 154, 39.18),
    "Random forest": (112.65, 285.8, 280_220, 276.15),
    "LightGBM": (21.13, 1918.7, 41_741, 3.00),
    "XGBoost": (26.10, 323.9, 247_291, 3.10),
}
"""Table 4: (training time in s, test set time in ms, windows per second, size in MB)."""
