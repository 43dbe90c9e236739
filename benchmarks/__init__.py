"""Each times convserve and its peers in one run, checks every result, and prints ratios."""
