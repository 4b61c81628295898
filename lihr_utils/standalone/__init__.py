"""LIHR for a training loop that is not ours."""
