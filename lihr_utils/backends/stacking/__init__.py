"""Many runs of the small transformer trained as one, to fill a GPU."""
