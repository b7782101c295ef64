"""Records real agents under gray failures and benign load, to train and to score MMSLA."""
