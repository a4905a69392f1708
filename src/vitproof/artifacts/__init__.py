"""The stored formats of runs, audits and comparisons. No other package refers to their keys."""
