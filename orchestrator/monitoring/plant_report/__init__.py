"""The report of a production plant, which unlike a campaign has no ground truth."""
