"""A declaration for each update rule. Its formulas are in the file of the same name in each back end."""
