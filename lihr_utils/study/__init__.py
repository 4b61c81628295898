"""What the notebooks share: a profile's experiments as frames, statistics, figures and tables."""
