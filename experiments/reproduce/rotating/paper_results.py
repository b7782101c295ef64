"""Values published in "Machine Learning Framework for Fault Detection and Diagnosis".

Unless a data set is named, they are for the paper's Dataset I.
"""

SCORES: dict[str, dict[str, tuple[float, ...]]] = {
    "I": {
        "rf": (0.30, 0.32, 0.30, 0.16, 0.21, 0.40),
        "rf-statistics": (0.78, 0.81, 0.85, 0.72, 0.73, 0.78),
        "rf-fft": (0.98, 0.99, 0.97, 0.95, 0.98, 0.99),
        "svm": (0.31, 0.34, 0.35, 0.20, 0.22, 0.40),
        "svm-statistics": (0.43, 0.39, 0.41, 0.43, 0.39, 0.51),
        "svm-fft": (0.98, 0.98, 0.98, 0.99, 0.98, 1),
        "cnn1d-time": (0.94, 0.95, 0.93, 0.90, 0.92, 0.99),
        "cnn1d-frequency": (0.99, 1, 1, 1, 1, 1),
        "cnn2d-time": (0.82, 0.82, 0.78, 0.74, 0.81, 0.97),
        "cnn2d-frequency": (0.99, 1, 1, 0.99, 1, 1),
    },
    "II": {
        "rf": (0.38, 0.45, 0.38, 0.30, 0.49, 0.37, 0.31),
        "rf-statistics": (0.84, 0.80, 0.72, 0.83, 0.93, 0.85, 0.92),
        "rf-fft": (0.90, 0.96, 0.90, 0.87, 0.77, 0.90, 0.95),
        "svm": (0.37, 0.35, 0.38, 0.29, 0.53, 0.36, 0.31),
        "svm-statistics": (0.63, 0.73, 0.51, 0.49, 0.67, 0.61, 0.75),
        "svm-fft": (0.95, 0.94, 0.92, 0.94, 0.98, 0.99, 0.95),
        "cnn1d-time": (0.37, 0.46, 0.25, 0.25, 0.40, 0.37, 0.32),
        "cnn1d-frequency": (1, 1, 1, 1, 1, 1, 1),
        "cnn2d-time": (0.64, 0.69, 0.45, 0.62, 0.70, 0.62, 0.73),
        "cnn2d-frequency": (0.99, 1, 0.99, 1, 0.99, 1, 1),
    },
}
"""Tables 4 and 5: accuracy, then each class's F1."""

TRAINING_TIME_S = dict(
    zip(SCORES["I"], (796, 32, 552, 14_226, 74, 384, 1662, 584, 694, 277), strict=True)
)
MISSED_FAULT_RATES = {
    "rf-statistics": 311 / 6372,
    "rf-fft": 16 / 6372,
    "svm-statistics": 854 / 6372,
    "svm-fft": 28 / 6372,
    "cnn1d-frequency": 1 / 6372,
    "cnn2d-frequency": 7 / 6372,
}
BEST_KERNELS = {
    "I": {
        "svm": "RBF, C 10, gamma scale",
        "svm-statistics": "RBF, C 100, gamma 0.1",
        "svm-fft": "RBF, C 100, gamma 0.001",
    },
    "II": {
        "svm": "degree 2, C 1, gamma 0.01",
        "svm-statistics": "RBF, C 100, gamma 0.1",
        "svm-fft": "linear, C 0.1",
    },
}

SNR_DB = (-10, -5, -3, 0, 3, 10, 15, 20)
NOISY_ACCURACY = {
    ("rf-fft", "test", 10): 0.36,
    ("rf-fft", "both", 10): 0.30,
    ("svm-fft", "test", 3): 0.62,
    ("svm-fft", "test", -10): 0.22,
    ("cnn2d-frequency", "test", 3): 0.71,
    ("cnn2d-frequency", "test", -10): 0.30,
}
"""By (model, noise phase, SNR in dB)."""
ACCURACY_AT_10_DB = {
    "rf-fft": "about 0.90, 0.36, 0.30",
    "svm-fft": "all within about 0.01 of 0.98",
    "cnn2d-frequency": "over 0.93, over 0.93, near 1",
}

THRESHOLDS = (0.7, 0.8, 0.9, 0.95, 0.99)
REJECTION_RATES = {
    "rf-statistics": {0.7: 0.7168, 0.8: 1.0, 0.9: 1.0, 0.95: 1.0},
    "rf-fft": {0.7: 1.0, 0.8: 1.0, 0.9: 1.0, 0.95: 1.0},
    "svm-fft": {0.7: 0.0, 0.8: 0.0, 0.9: 0.0, 0.95: 0.0},
    "cnn2d-frequency": {0.7: 0.0171, 0.8: 0.0282, 0.9: 0.0455, 0.95: 0.0647, 0.99: 0.1029},
}
"""By model and threshold: the fraction of bearing faults that a model of unbalance rejects."""
