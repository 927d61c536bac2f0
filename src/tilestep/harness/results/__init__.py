"""Storing, printing and drawing the results of `tilestep bench`."""
