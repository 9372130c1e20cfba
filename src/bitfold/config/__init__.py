"""Parameters, and the jobs that the resolve stage derives from them. No torch import."""
