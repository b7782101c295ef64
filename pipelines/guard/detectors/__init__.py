"""The detectors, which score how far each channel of a window is from the reference windows."""
