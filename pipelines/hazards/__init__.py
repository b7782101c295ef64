"""The data and pipeline hazards. Each level has a fixed strength, so campaigns are comparable."""
