"""`fogward demo`: injects, diagnoses and mitigates hazards on a local testbed."""
