"""Figures for people: the summary, the report page, the comparison and the gate."""
